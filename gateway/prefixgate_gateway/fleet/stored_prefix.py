"""Works out how much of a prompt each worker could load from the store."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import zip_longest
from typing import NamedTuple

from prefixgate.internal.cache.runs import run_ends, run_name
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_gateway.fleet.gaps import Gaps
from prefixgate_gateway.fleet.worker import Worker
from prefixgate_gateway.prompt.prompt import Prompt


class Stored(NamedTuple):
    """The prefix that one worker can load. Its tokens count from the start of the prompt."""

    num_runs: int  # that are stored
    num_resumable: int  # the part of those that ends at a snapshot, if the worker needs one
    num_tokens: int


class RunChains:
    """A prompt's runs, under each fingerprint of the workers that have a store."""

    def __init__(self, prompt: Prompt, block_size: int, workers: Mapping[str, Worker]) -> None:
        self._prompt = prompt
        self._block_size = block_size
        num_public = prompt.num_public_blocks
        self._fingerprints = {
            i: fingerprint
            for i, worker in workers.items()
            if (fingerprint := worker.status.store.fingerprint)
            and prompt.uses_cache
            # A worker without public prefixes hashes the prompt differently.
            and worker.public_blocks(num_public) == num_public
        }
        self._chains = [*{*self._fingerprints.values()}]  # the fingerprint of each
        self._needing_snapshots = {
            each for i, each in self._fingerprints.items() if workers[i].status.uses_snapshots
        }
        self._ends = run_ends(num_public, prompt.num_tokens // block_size, block_size)

    def add_to(self, request: pb.AcquireRequest, num_repeated_blocks: int) -> None:
        """Sets the request's chains of runs, with gaps among the repeated blocks."""
        if not self._chains:
            return
        gaps = Gaps.within(bisect_right(self._ends, num_repeated_blocks))
        hashes = [*map(self._hash_before, gaps.thin(self._ends))]
        request.run_gaps.count, request.run_gaps.stride = gaps
        request.run_chains[:] = [
            b"".join([run_name(each, fingerprint) for each in hashes])
            for fingerprint in self._chains
        ]
        if self._needing_snapshots:
            request.needs_snapshots[:] = [each in self._needing_snapshots for each in self._chains]

    def stored(self, reply: pb.AcquireResponse) -> dict[str, Stored]:
        """Returns each worker's stored prefix, given the index's answer, if it gave any."""
        if not self._chains or len(reply.stored_runs) != len(self._chains):
            return {}
        found = {}
        for fingerprint, num_runs, num_resumable in zip_longest(
            self._chains, reply.stored_runs, reply.resumable_runs, fillvalue=0
        ):
            if fingerprint not in self._needing_snapshots:
                num_resumable = num_runs
            elif num_resumable and self._ends[num_resumable - 1] > len(self._prompt.hashes):
                num_resumable = 0  # That snapshot is past the last token, which must be computed.
            found[fingerprint] = Stored(num_runs, num_resumable, self._num_tokens(num_resumable))
        return {i: found[fingerprint] for i, fingerprint in self._fingerprints.items()}

    @property
    def storable_tokens(self) -> int:
        """The most that the store could have."""
        return self._num_tokens(len(self._ends)) if self._chains else 0

    def _hash_before(self, end: int) -> bytes:
        if end <= len(self._prompt.hashes):
            return self._prompt.hashes[end - 1]
        return self._prompt.all_private_hashes(self._block_size)[-1]

    def _num_tokens(self, num_runs: int) -> int:
        if not (ends := self._ends[:num_runs]):
            return 0
        return min(ends[-1], len(self._prompt.hashes)) * self._block_size
