"""What the engine has done since it started."""

import operator
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.config.full_names import name_of
from prefixgate.internal.runtime.telemetry import OTHER_TENANTS, TenantLabels
from prefixgate_worker.policy.blocks import BlockPool
from prefixgate_worker.policy.events import Cause, Dropped
from prefixgate_worker.recent_inputs import RecentInputs
from prefixgate_worker.request import Request

TIERS = ("device", "host", "store")


class TenantOccupancy(NamedTuple):
    """A tenant's part of the pool, in tokens."""

    held: int
    share: int
    on_host: int  # the part of `held` that is swapped out


class Stats:
    def __init__(self, max_tenant_labels: int) -> None:
        self.computed_tokens = 0
        self.generated_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.steps = 0
        self.step_seconds = 0.0
        self.stale_plans = 0
        self.preemptions = 0
        self.reused_blocks = {"planned": 0, "extended": 0, "public": 0}
        # By label, so that tenants who come and go leave nothing behind. All causes are there from
        # the start, as rate() misses a series that starts above 0.
        self.dropped_blocks: dict[str, dict[Cause, int]] = {}
        self.compile_seconds: dict[str, float] = {}  # by label too
        self.reused_tokens: dict[str, dict[str, int]] = {}  # and then by tier
        self.prompt_tokens: Counter[str] = Counter()  # by tenant
        self.cached_tokens: Counter[str] = Counter()
        self.recent_inputs = RecentInputs(time.monotonic)
        self._max_tenant_labels = max_tenant_labels
        self._labels = TenantLabels(max_tenant_labels)

    def add_tenants(self, tenants: Collection[str]) -> None:
        """If every tenant can have a label, none waits for its first block to get one."""
        if len(tenants) <= self._max_tenant_labels:
            for tenant in tenants:
                self._label(tenant)

    def tenant_removed(self, tenant: str) -> None:
        del self.prompt_tokens[tenant], self.cached_tokens[tenant]
        self.recent_inputs.forget(tenant)

    def held_tokens_by_label(self, pool: BlockPool, block_size: int) -> dict[str, int]:
        held = dict.fromkeys(self.dropped_blocks, 0)
        for tenant, holding in pool.holdings.items():
            if tenant != PUBLIC and (label := self.label_given(tenant)) in held:
                held[label] += holding.num_held * block_size
        return held

    def sum_by_label(
        self, holders: Iterable[tuple[str, TenantOccupancy]]
    ) -> dict[str, TenantOccupancy]:
        """Adds up tenants' occupancies for each label. A tenant that holds nothing has no share."""
        by_label = dict.fromkeys(self.dropped_blocks, TenantOccupancy(0, 0, 0))
        for tenant, occupancy in holders:
            if (label := self.label_given(tenant)) in by_label:
                by_label[label] = TenantOccupancy(*map(operator.add, by_label[label], occupancy))
        return by_label

    def label_given(self, tenant: str) -> str:
        """Gives out no new label, since a scrape must change nothing."""
        return name if (name := name_of(tenant)) in self.dropped_blocks else OTHER_TENANTS

    def dropped(self, event: Dropped) -> None:
        if event.tenant != PUBLIC:
            self.dropped_blocks[self._label(event.tenant)][event.cause] += 1

    def compiled(self, tenant: str, seconds: float) -> None:
        self.compile_seconds[self._label(tenant)] += seconds

    def admitted(self, request: Request, reused: list[int], num_from_host: int) -> None:
        """Checks the plan against the blocks that really hold the request's hashes."""
        if request.tenant != PUBLIC:
            by_tier = self.reused_tokens[self._label(request.tenant)]
            from_pool = (request.cached_tokens or 0) - request.loaded_tokens
            from_host = min(from_pool, num_from_host * request.block_size)
            by_tier["device"] += from_pool - from_host
            by_tier["host"] += from_host
            by_tier["store"] += request.loaded_tokens
        plan = request.spec.plan
        num_public = min(request.num_public, len(reused))
        depth = request.num_public + plan.num_blocks
        planned = 0
        if plan.num_blocks:
            if depth <= len(reused) and reused[depth - 1] == plan.last_block:
                planned = plan.num_blocks
            else:
                self.stale_plans += 1
        self.reused_blocks["public"] += num_public
        self.reused_blocks["planned"] += planned
        self.reused_blocks["extended"] += len(reused) - num_public - planned

    def ended(self, request: Request) -> None:
        """Counts a request's input in its tenant's hit rate, unless it only warmed the cache."""
        tenant, cached = request.tenant, request.cached_tokens
        if cached is not None and request.spec.max_tokens and not request.spec.resumed:
            prompt = max(request.input_tokens, cached)
            self.prompt_tokens[tenant] += prompt
            self.cached_tokens[tenant] += cached
            self.recent_inputs.count(tenant, request.reported_miss_reason(), prompt, cached)

    def _label(self, tenant: str) -> str:
        label = self._labels(tenant)
        if label not in self.dropped_blocks:
            self.dropped_blocks[label] = dict.fromkeys(Cause, 0)
            self.compile_seconds[label] = 0.0
            self.reused_tokens[label] = dict.fromkeys(TIERS, 0)
        return label
