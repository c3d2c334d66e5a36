"""Takes memory back from grammars when a worker nears its memory limit.

llguidance tells neither a grammar's size nor an answer's, which grows with each token. So they may
have the memory that is free, and lose it when that runs short.
"""

import asyncio
import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

import structlog

from prefixgate_worker.grammars.cache import GrammarCache
from prefixgate_worker.grammars.constraint import Constraint

_CHECK_SECONDS = 0.05
# What is kept free, for a step and for growth between two checks. A low limit cannot spare it all.
_MARGIN_BYTES, _MAX_MARGIN_FRACTION = 256 << 20, 1 / 8

log = structlog.get_logger()


class MemoryGuard:
    """Belongs to the event loop."""

    def __init__(self, cache: GrammarCache, free_bytes: Callable[[], int]) -> None:
        self._cache, self._free_bytes = cache, free_bytes
        self._margin = min(_MARGIN_BYTES, free_bytes() * _MAX_MARGIN_FRACTION)
        self._tenants: WeakKeyDictionary[Constraint, str] = WeakKeyDictionary()

    def watch(self, tenant: str, constraint: Constraint) -> None:
        self._tenants[constraint] = tenant
        self._relieve()  # Many answers may copy their grammar in one turn of the event loop.

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._relieve()

    def _relieve(self) -> None:
        """Drops cached grammars, and then if need be the answers of one tenant, the costliest."""
        while self._is_short():
            if not self._cache.drop_costliest_tenant():
                self._end_costliest_answers()
                return

    def _is_short(self) -> bool:
        if self._free_bytes() >= self._margin:
            return False
        with contextlib.suppress(AttributeError):  # glibc keeps freed pages until it is asked.
            ctypes.CDLL(None).malloc_trim(0)
        return self._free_bytes() < self._margin

    def _end_costliest_answers(self) -> None:
        answers = defaultdict[str, list[Constraint]](list)
        for constraint, tenant in self._tenants.items():
            if constraint.is_open:
                answers[tenant].append(constraint)
        if answers:
            tenant = max(answers, key=lambda name: sum(each.seconds for each in answers[name]))
            log.warning("memory is short, so a tenant's answers under schemas end", tenant=tenant)
            for constraint in answers[tenant]:
                constraint.close("the worker is short of memory")
