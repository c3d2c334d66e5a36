"""The times that gateways and workers agree on, so that no gateway can miss a purge."""

# A gateway that has heard from no worker for this long drops all that a purge could concern.
# A purge therefore waits only a little longer than this for a gateway that is silent.
LEASE_SECONDS = 10.0
# How long a worker keeps a purge for a gateway that comes back, or that it has not met yet.
REPLAY_SECONDS = 60.0
