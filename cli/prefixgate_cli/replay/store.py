"""A store with the real index and eviction, and no objects.

A run is one block, of one byte. A snapshot is one object, with a byte for each of its pages.
"""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import NoReturn

from prefixgate.internal.cache.runs import snapshot_run_name
from prefixgate.internal.settings.store import StoreLimitOptions
from prefixgate.internal.store.paths import ObjectPath
from prefixgate_cache.index import Index
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import Stored, StoreIndex
from prefixgate_cache.store.ledger import Ledger
from prefixgate_cache.store.trimming import Trimmer

_SCOPE_ID, _SECRET_ID = bytes(16), bytes(8)


class ObjectFreeStore:
    def __init__(self, index: Index, num_blocks: int) -> None:
        self._index = StoreIndex(index, secrets.token_hex(16))
        self._ledger = Ledger(num_blocks, StoreLimitOptions().kv_store_protection_seconds, {})
        self._trimmer = Trimmer(self._index, self._ledger, lambda *_: None, _give_up)
        self.id = self._index.id

    async def write(
        self, tenant: str, hashes: Sequence[bytes], num_stored: int, snapshots: Mapping[int, int]
    ) -> None:
        """Adds the rest of a chain, and then makes room. A trace's tenants have no TTL.

        `snapshots` maps the depth of each new snapshot to its size.
        """
        now, parents = self._index.clock(), [b"", *hashes]
        objects = [(hashes[n], parents[n], 1) for n in range(num_stored, len(hashes))]
        objects += [
            (snapshot_run_name(parents[n]), parents[n], size) for n, size in snapshots.items()
        ]
        runs = [
            Stored(ObjectPath(tenant, _SCOPE_ID, _SECRET_ID, name, parent), size, now)
            for name, parent, size in objects
        ]
        if runs:
            await self._index.publish(tenant, runs)
            self._ledger.note(tenant, await self._index.describe(tenant))
            while await self._trimmer.keep_to_limit():
                pass

    async def close(self) -> None:
        """The keys would stay for a day in a Redis that the user gave."""
        with contextlib.suppress(IndexUnavailable):
            for tenant in self._ledger:
                await self._index.erase(tenant)


def _give_up(error: IndexUnavailable) -> NoReturn:
    raise error
