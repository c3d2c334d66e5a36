"""The hits of a cache that starts empty and never evicts, on the gateway's own tokens."""

import time
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from prefixgate.internal.cache import hashing
from prefixgate.internal.cache.snapshots import Hints
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_cli.explain import stand_in
from prefixgate_cli.explain.snapshots import SimulatedSnapshots
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.builder import PromptBuilder
from prefixgate_gateway.prompt.chat import uses_tools
from prefixgate_gateway.prompt.memory import PromptMemory

_MEMORY_BYTES = 128 << 20


class Chain(NamedTuple):
    num_tokens: int
    hashes: list[bytes]  # of its full blocks; none if it bypasses the cache
    hints: Hints = Hints()


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    # What the cache holds at the end.
    tokens_in_blocks: int = 0
    tokens_in_snapshots: int = 0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Simulator:
    def __init__(self, tokenizer: Tokenizer, block_size: int, snapshot_tokens: int = 0) -> None:
        """With `snapshot_tokens`, a prompt resumes only at a snapshot, which has that size."""
        self._snapshot_tokens = snapshot_tokens
        self.tokenizer = tokenizer
        self._block_size = block_size
        self._prompts = PromptBuilder(tokenizer, "", "", block_size)
        self._memory = PromptMemory(_MEMORY_BYTES)

    def chain(self, tenant: str, request: pb.GenerateRequest) -> Chain:
        """Raises Refusal for an input that the gateway could not tokenise."""
        if self.needs_stand_in(request):
            request = stand_in.tools_as_text(request)
        memory = self._memory.of(tenant, time.monotonic())
        prompt = self._prompts.prepare(
            tenant, request, (), tenants_memory=memory, finds_hints=bool(self._snapshot_tokens)
        )
        hashes = prompt.all_private_hashes(self._block_size) if prompt.uses_cache else []
        return Chain(prompt.num_tokens, hashes, prompt.hints or Hints())

    def needs_stand_in(self, request: pb.GenerateRequest) -> bool:
        """Whether it uses tools, for which the gateway would refuse it on this model."""
        return bool(self.tokenizer.markup.why_no_tools) and uses_tools(request)

    def run(self, chains: Iterable[Chain]) -> Totals:
        cache: set[bytes] = set()
        snapshots = SimulatedSnapshots(self._block_size)
        prompt_tokens = cached_blocks = 0
        for num_tokens, hashes, hints in chains:
            reusable = hashes[: hashing.reusable_blocks(num_tokens, self._block_size)]
            num_hits = len([*takewhile(cache.__contains__, reusable)])
            cache.update(hashes[num_hits:])
            if self._snapshot_tokens and hashes:
                num_hits = snapshots.serve(num_tokens, hashes, hints, num_hits)
            prompt_tokens += num_tokens
            cached_blocks += num_hits
        held = len(cache) * self._block_size, len(snapshots) * self._snapshot_tokens
        return Totals(prompt_tokens, cached_blocks * self._block_size, *held)
