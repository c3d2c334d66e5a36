"""Sends the engine's reports to the API server, which passes them on to the worker."""

from itertools import islice

import zmq

from prefixgate_worker.policy.events import Cause
from prefixgate_worker.vllm_plugin.host import DIRECT, HostedRequest
from prefixgate_worker.vllm_plugin.protocol import Chain, Evicted, Report, Snapshot, encode

# A request leaves snapshots at the ends of its prompt and its answer, and where it left a chain.
# Overlapping windows add more. Finding each one walks the chain, so only the deepest are reported.
_MAX_SNAPSHOTS = 4


class Reports:
    def __init__(self, dropped: dict[Cause, list[bytes]], *, is_dense: bool) -> None:
        """`dropped` fills with the keys that leave the cache. This class reports and empties it."""
        self.session = b""  # empty while there is none
        self._dropped = dropped
        self._is_dense = is_dense
        self._queued: list[Report] = []
        self._socket: zmq.Socket[bytes] | None = None

    def connect(self, address: str) -> None:
        self._socket = zmq.Context.instance().socket(zmq.PUSH)
        for option in (zmq.SNDHWM, zmq.LINGER):  # Neither a send nor an exit waits.
            self._socket.setsockopt(option, 0)
        self._socket.connect(address)

    def add(self, report: Report) -> None:
        self._add_evictions()  # A key can be evicted and then cached again, so the order matters.
        self._queued.append(report)

    def add_for(self, request: HostedRequest, report: Report) -> None:
        if request.tenant != DIRECT:
            self.add(report)

    def add_holdings(self, request: HostedRequest) -> None:
        """Reports where a hit on the request's tokens can now end."""
        number = request.tag.number
        if request.chain:
            self.add_for(request, Chain(number, request.chain_start, request.chain))
            request.chain = []
        elif not self._is_dense and request.tag.caches and request.tenant != DIRECT:
            for num_blocks, keys in islice(request.snapshots(), _MAX_SNAPSHOTS):
                self.add(Snapshot(number, num_blocks, keys))

    def flush(self) -> None:
        self._add_evictions()
        if self._queued and self._socket and self.session:
            self._socket.send(self.session + encode(self._queued))
        self._queued.clear()

    def _add_evictions(self) -> None:
        if self._dropped:
            self._queued += [Evicted(cause, keys) for cause, keys in self._dropped.items()]
            self._dropped.clear()
