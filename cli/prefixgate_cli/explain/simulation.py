"""The hits of a cache that starts empty and never evicts, on the gateway's own tokens."""

import time
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from prefixgate.internal.cache import hashing
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_cli.explain import stand_in
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.builder import PromptBuilder
from prefixgate_gateway.prompt.chat import uses_tools
from prefixgate_gateway.prompt.memory import PromptMemory

_MEMORY_BYTES = 128 << 20


class Chain(NamedTuple):
    num_tokens: int
    hashes: list[bytes]  # of its full blocks; none if it bypasses the cache


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Simulator:
    def __init__(self, tokenizer: Tokenizer, block_size: int) -> None:
        self.tokenizer = tokenizer
        self._block_size = block_size
        self._prompts = PromptBuilder(tokenizer, "", "", block_size)
        self._memory = PromptMemory(_MEMORY_BYTES)

    def chain(self, tenant: str, request: pb.GenerateRequest) -> Chain:
        """Raises Refusal for an input that the gateway could not tokenise."""
        if self.needs_stand_in(request):
            request = stand_in.tools_as_text(request)
        memory = self._memory.of(tenant, time.monotonic())
        prompt = self._prompts.prepare(tenant, request, (), tenants_memory=memory)
        hashes = prompt.all_private_hashes(self._block_size) if prompt.uses_cache else []
        return Chain(prompt.num_tokens, hashes)

    def needs_stand_in(self, request: pb.GenerateRequest) -> bool:
        """Whether it uses tools, for which the gateway would refuse it on this model."""
        return bool(self.tokenizer.markup.why_no_tools) and uses_tools(request)

    def run(self, chains: Iterable[Chain]) -> Totals:
        cache: set[bytes] = set()
        prompt_tokens = cached_blocks = 0
        for num_tokens, hashes in chains:
            reusable = hashes[: hashing.reusable_blocks(num_tokens, self._block_size)]
            num_hits = len([*takewhile(cache.__contains__, reusable)])
            cache.update(hashes[num_hits:])
            prompt_tokens += num_tokens
            cached_blocks += num_hits
        return Totals(prompt_tokens, cached_blocks * self._block_size)
