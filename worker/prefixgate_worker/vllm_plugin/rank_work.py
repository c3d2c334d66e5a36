"""Sends the ranks their work on blocks: zeroing, and copies to and from the store.

The work joins the ranks' queue of steps, so each job sees every earlier step's writes, and comes
before every later step. The engine does not wait for it.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from prefixgate_worker.vllm_plugin.blocks import Blocks
from prefixgate_worker.vllm_plugin.host import Ranks

Then = Callable[[list[Any]], None]  # takes each rank's result


class RankWork:
    def __init__(self, blocks: Blocks) -> None:
        self.ranks: Ranks | None = None  # set before the server takes any request
        self._blocks = blocks
        self._under_way: deque[tuple[Future[list[Any]], Then | None]] = deque()

    @property
    def is_pending(self) -> bool:
        return bool(self._blocks.dirty or self._under_way)

    def call(self, method: str, *arguments: object, then: Then | None = None) -> None:
        """Zeroes every freed block, and then calls a method of each rank's `Memory`."""
        self.zero_freed()
        self._call(method, *arguments, then=then)

    def zero_freed(self) -> None:
        self._zero(self._blocks.dirty)

    def zero_for_step(self, freed_before: set[int]) -> None:
        """Zeroes what must be zero for the step that has just been scheduled.

        `freed_before` had been freed when vLLM began to schedule. A block that it has freed since
        can still be in this step, as the source of a copy. Unless the step also takes that block
        anew, it is left for the next step.
        """
        dirty, is_held = self._blocks.dirty, self._blocks.pool.is_held
        retaken = {each for each in dirty if is_held(each)}
        dirty -= retaken
        self._zero(freed_before | retaken)

    def collect(self) -> None:
        """Acts on the jobs that are done. A failed job raises, since the KV is then in doubt."""
        while self._under_way and self._under_way[0][0].done():
            future, then = self._under_way.popleft()
            results = future.result()
            if then:
                then(results)

    def forget_callbacks(self) -> None:
        self._under_way = deque((future, None) for future, _ in self._under_way)

    def _zero(self, block_ids: set[int]) -> None:
        if block_ids:
            self._call("zero", sorted(block_ids))
            block_ids.clear()

    def _call(self, method: str, *arguments: object, then: Then | None = None) -> None:
        assert self.ranks
        self._under_way.append((self.ranks.call(method, *arguments), then))
