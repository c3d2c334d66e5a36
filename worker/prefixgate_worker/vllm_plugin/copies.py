"""Copies blocks to and from the file that the worker shares with the ranks, for the store."""

from collections import deque
from collections.abc import Callable
from itertools import accumulate

from prefixgate_worker.vllm_plugin.blocks import Blocks
from prefixgate_worker.vllm_plugin.host import HostedRequest
from prefixgate_worker.vllm_plugin.protocol import Attach, Done, Load, Proceed, Save
from prefixgate_worker.vllm_plugin.rank_work import RankWork
from prefixgate_worker.vllm_plugin.reports import Reports

# Every tenant's step waits for these, and the executor's queue holds only ten calls.
_MAX_PER_STEP = 4


class Copies:
    def __init__(
        self,
        blocks: Blocks,
        block_size: int,
        work: RankWork,
        reports: Reports,
        find: Callable[[int], HostedRequest | None],
    ) -> None:
        self.pending: deque[Attach | Save | Load | Proceed] = deque()
        self.rank_bytes: list[int] = []  # each rank's part of a block; empty if none can be stored
        self._blocks = blocks
        self._block_size = block_size
        self._work = work
        self._reports = reports
        self._find = find
        self._file_bytes = 0  # 0 unless every rank has the file
        self._attaching: Attach | None = None
        self._must_detach = False

    @property
    def is_pending(self) -> bool:
        return bool(self.pending or self._must_detach)

    def detach(self) -> None:
        self.pending.clear()
        self._file_bytes, self._must_detach = 0, True

    def advance(self) -> None:
        """Starts a few of the pending copies."""
        if self._must_detach:
            self._must_detach = False
            self._work.call("detach")
        for _ in range(min(len(self.pending), _MAX_PER_STEP)):
            command = self.pending.popleft()
            if isinstance(command, Proceed):
                if request := self._find(command.number):
                    request.awaits_kv = False
                continue
            if isinstance(command, Attach):
                problem = self._attach(command)
            else:
                problem = self._save(command) if isinstance(command, Save) else self._load(command)
            if problem:
                self._reports.add(Done(command.call, problem))

    def _attach(self, command: Attach) -> str:
        if not self.rank_bytes:
            return "this model's KV cannot be stored"

        def attached(problems: list[str]) -> None:
            is_latest = self._attaching is command
            self._file_bytes = command.num_bytes if is_latest and not any(problems) else 0
            self._reports.add(Done(command.call, max(problems)))

        self._file_bytes, self._attaching = 0, command
        offsets = [0, *accumulate(self.rank_bytes)]
        self._work.call("attach", command.name, command.num_bytes, offsets, then=attached)
        return ""

    def _save(self, command: Save) -> str:
        if not self._is_in_file(command.offset, len(command.keys)):
            return "the blocks are outside the attached file"
        if (block_ids := self._blocks.locate(command.tenant, command.keys)) is None:
            return "the blocks are no longer cached"
        self._copy("read", block_ids, command)
        return ""

    def _load(self, command: Load) -> str:
        if not self._is_in_file(command.offset, command.num_blocks):
            return "the blocks are outside the attached file"
        request = self._find(command.number)
        if not (request and request.is_running and request.awaits_kv and request.tag.caches):
            return "the request awaits no KV"
        end = (command.first_block + command.num_blocks) * self._block_size
        if command.first_block * self._block_size != request.num_hit or end >= request.num_tokens:
            return "the blocks do not extend the request's prefix"
        self._blocks.asking = request
        self._copy("write", request.extend_prefix(command.num_blocks), command)
        return ""

    def _is_in_file(self, offset: int, num_blocks: int) -> bool:
        end = offset + num_blocks * sum(self.rank_bytes)
        return bool(self._file_bytes) and not offset % 8 and end <= self._file_bytes

    def _copy(self, method: str, block_ids: list[int], command: Save | Load) -> None:
        done = Done(command.call)
        self._work.call(method, block_ids, command.offset, then=lambda _: self._reports.add(done))
