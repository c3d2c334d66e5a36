"""The version of what gateways and workers say to each other."""

# Raise it when a gateway would answer, bill or purge wrongly through a worker of the last release.
# The gateway then refuses that worker by name. Give the upgrade step in CHANGELOG.md.
PROTOCOL = 1
