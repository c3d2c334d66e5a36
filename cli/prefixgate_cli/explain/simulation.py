"""The hits of a cache that starts empty and never evicts, on the gateway's own tokens."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from prefixgate.internal.cache import hashing
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_cli.explain.entry import Entry
from prefixgate_gateway.prompts import Prompts
from prefixgate_gateway.tokenizer import Tokenizer


class Chain(NamedTuple):
    num_tokens: int
    hashes: list[bytes]  # of its full blocks; none if it bypasses the cache


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens


class Simulator:
    def __init__(self, tokenizer: Tokenizer, block_size: int) -> None:
        self.tokenizer = tokenizer
        self._block_size = block_size
        self._prompts = Prompts(tokenizer, "", "", block_size)

    def chain(self, tenant: str, request: pb.GenerateRequest) -> Chain:
        """Raises Refusal for an input that the gateway could not tokenise."""
        size = self._block_size
        key = hashing.namespace_key(b"", tenant, request.cache_scope, "", size)
        tokens = self._prompts.tokenize(tenant, key, request)
        hashes = [] if request.bypass_cache else hashing.chain(key, tokens, size)
        return Chain(len(tokens) // hashing.TOKEN_BYTES, hashes)

    def chain_of(self, entry: Entry) -> Chain:
        request = entry.request()
        request.cache_scope, request.bypass_cache = entry.cache_scope, entry.bypass_cache
        return self.chain(entry.tenant, request)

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
