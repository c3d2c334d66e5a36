"""One request's blocks, as the store sees them."""

import time

from prefixgate.internal.cache.runs import Run, run_blocks, snapshot_runs
from prefixgate.internal.cache.scopes import outer_scope
from prefixgate.internal.cache.snapshots import Role
from prefixgate.internal.store.paths import SecretPath
from prefixgate_worker.policy.sealing import private_runs, secret_path
from prefixgate_worker.request import Request

_LOOKUP_SECONDS = 0.25  # How old the index's answer may be when a request arrives.


class Chain:
    def __init__(self, request: Request, fingerprint: str) -> None:
        self.request = request
        # A purge that covers any of its runs covers this.
        self.scope = secret_path(request.tenant, request.scope_id)
        self._fingerprint = fingerprint
        self._runs = self._name_runs()
        self.planned = self._runs[: request.spec.stored_runs]  # what the index believes is stored
        self.num_stored = len(self.planned)  # leading runs that are stored, or on their way
        self.known_at = request.arrived_at - _LOOKUP_SECONDS  # when those after them were not
        self.num_planned = self.planned[-1].end if self.planned else 0  # blocks it expects to load
        self._snapshot_depths: set[int] = set()  # where it stores snapshots

    def plan_snapshots(self) -> None:
        """Adds snapshots for the store to the request's plan. Those lie at the ends of runs."""
        request, table = self.request, self.request.page_table
        size, plan = run_blocks(request.block_size), table.plan
        resumable = self.planned[: request.spec.resumable_runs]
        usable_end = resumable[-1].end if resumable else 0
        table.stored_depth = usable_end if usable_end <= request.num_reusable else 0
        table.num_matched = min(self.num_planned, request.num_reusable)
        self.num_planned = table.stored_depth
        # Of a turn's own snapshots, the first is the likeliest to match the next turn.
        turn = sorted(depth for depth, role in plan.items() if role < Role.LASTING)[:1]
        lasting = [depth for depth, role in plan.items() if role is Role.LASTING]
        wanted = [] if request.spec.in_memory else [*turn, *lasting, table.num_matched]
        self._snapshot_depths = {depth // size * size for depth in [*wanted, table.stored_depth]}
        for depth in self._snapshot_depths:
            plan.add(depth, Role.TURN)
        table.store_interval = 0 if request.spec.in_memory else size

    def add_answers_snapshot(self) -> None:
        table = self.request.page_table
        self._snapshot_depths.add(table.answer_depth)
        table.unstored.append(table.answer_depth)

    def owner(self, run: Run) -> tuple[bytes, SecretPath]:
        """Returns a run's sealing key and scope. A run with a block of an end user's is theirs."""
        request = self.request
        if request.spec.user_key and (run.snapshot or run.end) > request.num_shared:
            return request.spec.user_key, self.scope
        return request.sealing_key, secret_path(request.tenant, outer_scope(request.scope_id))

    def loadable(self, depth: int) -> list[Run]:
        """The stored runs that would take the request further than its first `depth` blocks."""
        if not self.request.num_public <= depth < self.request.num_reusable:
            return []
        stored = self.planned[: self.num_stored]
        if not (table := self.request.pages):
            return [
                run for run in stored if run.end > depth and run.start < self.request.num_reusable
            ]
        if table.stored_depth <= depth:
            return []
        num_held = table.num_common_pages(table.num_resumable, table.stored_depth)
        pages = [run for run in self._snapshot_runs(table.stored_depth) if run.end > num_held]
        return [*(run for run in stored if depth < run.end <= table.stored_depth), *pages]

    def hashes_of(self, run: Run) -> list[bytes]:
        """Returns the hashes under which the pool caches a run's blocks or pages."""
        request, hashes = self.request, self.request.hashes
        if run.snapshot:
            hashes = request.page_table.snapshot_hashes(hashes, run.snapshot)
        return hashes[run.start : run.end]

    def lose(self, run: Run) -> None:
        """Its object cannot be read. It is written again, and so are the later ones."""
        if not run.snapshot:
            self.num_stored = min(self.num_stored, self._runs.index(run))
        if table := self.request.pages:
            table.stored_depth = 0
        self.known_at = time.monotonic()

    def take_unstored(self) -> list[Run]:
        """Returns the runs that the request has completed, and counts them as stored."""
        runs = self._take_unstored_blocks()
        if (table := self.request.pages) and table.unstored:
            depths, table.unstored = table.unstored, []
            for depth in depths:
                if depth in self._snapshot_depths and depth > table.stored_depth:
                    runs += self._snapshot_runs(depth)
        return runs

    def _snapshot_runs(self, depth: int) -> list[Run]:
        after = next(run for run in self._runs if run.end == depth)
        num_pages = self.request.page_table.num_pages_at(depth)
        return snapshot_runs(after, num_pages, self.request.block_size)

    def _take_unstored_blocks(self) -> list[Run]:
        request, size = self.request, run_blocks(self.request.block_size)
        num_complete = request.num_cached_blocks // size - request.num_public // size
        if num_complete <= self.num_stored:
            return []
        if num_complete > len(self._runs):  # The answer has filled one.
            self._runs = self._name_runs()
        first, self.num_stored = self.num_stored, num_complete
        return self._runs[first:num_complete]

    def _name_runs(self) -> list[Run]:
        return private_runs(self.request, self.request.block_size, self._fingerprint)
