"""What the engine has done since it started."""

from collections import Counter
from dataclasses import dataclass, field

from prefixgate_worker.kv.blocks import Block, Cause
from prefixgate_worker.request import Request


@dataclass
class Stats:
    computed_tokens: int = 0
    generated_tokens: int = 0
    steps: int = 0
    step_seconds: float = 0.0
    stale_plans: int = 0
    reused_blocks: Counter[str] = field(default_factory=Counter)  # public, planned or extended
    unlisted_blocks: Counter[tuple[str, Cause]] = field(default_factory=Counter)  # by tenant too
    prompt_tokens: Counter[str] = field(default_factory=Counter)  # by tenant
    cached_tokens: Counter[str] = field(default_factory=Counter)

    def unlisted(self, block: Block, cause: Cause) -> None:
        self.unlisted_blocks[block.tenant, cause] += 1

    def admitted(self, request: Request, prefix: list[Block]) -> None:
        """Checks the plan against the blocks that really hold the request's hashes."""
        plan = request.spec.plan
        num_public = min(request.num_public, len(prefix))
        depth = request.num_public + plan.num_blocks
        planned = 0
        if plan.num_blocks:
            if depth <= len(prefix) and prefix[depth - 1].id == plan.last_block:
                planned = plan.num_blocks
            else:
                self.stale_plans += 1
        self.reused_blocks["public"] += num_public
        self.reused_blocks["planned"] += planned
        self.reused_blocks["extended"] += len(prefix) - num_public - planned

    def ended(self, request: Request) -> None:
        if (
            request.cached_tokens is not None
            and request.spec.max_tokens
            and not request.spec.resumed
        ):
            self.prompt_tokens[request.tenant] += request.num_input
            self.cached_tokens[request.tenant] += request.cached_tokens
