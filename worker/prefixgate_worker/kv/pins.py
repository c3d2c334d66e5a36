"""Warmed prefixes that keep their blocks and their lease for a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from prefixgate.internal.rpc.calls import Refusal
from prefixgate_worker.kv.blocks import PUBLIC
from prefixgate_worker.kv.manager import Chains
from prefixgate_worker.kv.quotas import Quotas
from prefixgate_worker.request import Request

# Pins on one long prefix take few blocks, but each keeps a whole table and a lease.
MAX_PINS_PER_TENANT = 256


@dataclass
class _Pin:
    request: Request
    until: float


class Pins:
    def __init__(self, chains: Chains, quotas: Quotas, clock: Callable[[], float]) -> None:
        self._chains = chains
        self._quotas = quotas
        self._clock = clock
        self._pins: dict[bytes, _Pin] = {}  # by the chain's last hash

    def requests(self) -> Iterator[Request]:
        return (pin.request for pin in self._pins.values())

    def pinned_hashes(self, tenant: str) -> set[bytes]:
        requests = (request for request in self.requests() if request.tenant == tenant)
        return {each for request in requests for each in request.hashes[request.num_public :]}

    def check_fits(self, request: Request) -> None:
        """Raises Refusal if the tenant's pins would outgrow its share."""
        tenant = request.tenant
        if tenant == PUBLIC:
            return
        own = [pin for pin in self._pins.values() if pin.request.tenant == tenant]
        pinned = len(self.pinned_hashes(tenant).union(request.hashes[request.num_public :]))
        share, size = self._quotas.standing(tenant).share, request.block_size
        if pinned > share:
            problem = f"pins would hold {pinned * size} tokens, over the share of {share * size}"
        elif len(own) >= MAX_PINS_PER_TENANT and request.hashes[-1] not in self._pins:
            problem = f"a tenant can have {MAX_PINS_PER_TENANT} pins on a worker"
        else:
            return
        first_end = min((pin.until for pin in own), default=0.0)
        raise Refusal(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"pin_seconds: {problem}",
            retry_seconds=max(1.0, first_end - self._clock()),
        )

    def add(self, request: Request) -> None:
        """Takes over a finished request's blocks. Pinning again never shortens a pin."""
        until = self._clock() + request.spec.pin_seconds
        if earlier := self._pins.get(request.hashes[-1]):
            until = max(until, earlier.until)
            self._chains.let_go(earlier.request)
        self._pins[request.hashes[-1]] = _Pin(request, until)

    def remove(self, matches: Callable[[Request], bool]) -> None:
        self._end([key for key, pin in self._pins.items() if matches(pin.request)])

    def break_one(self, tenants: set[str]) -> bool:
        """Ends these tenants' shortest pin. Returns whether they had one."""
        keys = [key for key, pin in self._pins.items() if pin.request.tenant in tenants]
        self._end(sorted(keys, key=lambda key: self._pins[key].until)[:1])
        return bool(keys)

    def refresh(self) -> None:
        """Ends expired pins, and relists what an index that lost its leases has evicted."""
        now = self._clock()
        self._end([key for key, pin in self._pins.items() if pin.until <= now])
        for request in self.requests():
            self._chains.publish(request)

    def _end(self, keys: list[bytes]) -> None:
        for key in keys:
            self._chains.let_go(self._pins.pop(key).request)
