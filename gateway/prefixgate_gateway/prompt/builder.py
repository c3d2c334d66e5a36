"""Builds a Prompt from a request's text, messages or token ids."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter

from prefixgate.internal.cache import hashing, scopes
from prefixgate.internal.cache.hashing import TOKEN_BYTES
from prefixgate.internal.cache.snapshots import Hints
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import PublicPrefix
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.model.encoders import NO_LIMIT
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.encoding import common_length
from prefixgate_gateway.prompt.input_tokens import InputTokens
from prefixgate_gateway.prompt.instructions import count_instruction_tokens, leading_messages
from prefixgate_gateway.prompt.memory import TenantMemory
from prefixgate_gateway.prompt.prompt import Lifetime, Prompt
from prefixgate_gateway.request import inline
from prefixgate_gateway.request.validation import MAX_KEEP_SECONDS

Input = pb.GenerateRequest | pb.WarmRequest

# Above these, preparing an input takes about a millisecond, and leaves the event loop.
_INLINE_CHARS = 2048
_INLINE_MESSAGES = 16
_INLINE_TOKEN_IDS = 8192
_MAX_TOKEN_ID_BYTES = 5
_COST_IN_BYTES = 2  # Hashing a block takes as long as tokenising this much.


def scope_of(request: Input) -> str:
    return request.cache_scope or request.cache_salt


def audience_of(request: Input) -> bytes:
    """Returns a name for who may reuse what is remembered of a request: its scope and its user."""
    return hashing.length_prefixed(scope_of(request), request.user, request.user_qualifier)


def is_long(request: Input) -> bool:
    """Tells whether preparing the input takes long enough to need a thread."""
    if len(request.token_ids) > _INLINE_TOKEN_IDS or len(request.messages) > _INLINE_MESSAGES:
        return True
    return request.ByteSize() > _INLINE_CHARS + _MAX_TOKEN_ID_BYTES * len(request.token_ids)


def inputs_of(request: Input) -> Iterator[Input]:
    """Yields, for each input, a request that has it alone and is cached in the same way."""
    if isinstance(request, pb.WarmRequest) or not request.prompts:
        yield request
        return
    for each in request.prompts:
        yield pb.GenerateRequest(
            prompt=each.text,
            token_ids=each.token_ids,
            cache_scope=scope_of(request),
            bypass_cache=request.bypass_cache,
            user=request.user,
            user_qualifier=request.user_qualifier,
            keep_seconds=request.keep_seconds,
            in_memory=request.in_memory,
        )


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, secret: str, model: str, block_size: int) -> None:
        self.tokenizer = tokenizer
        self.block_size = block_size
        self._secret = secret.encode()
        self._model = model
        self.public_sealing_key = hashing.namespace_key(
            self._secret, hashing.PUBLIC, "", model, block_size
        )

    def scope_id(self, tenant: str, request: Input) -> bytes:
        return scopes.scope_id(self._secret, tenant, scope_of(request), request.user)

    def prepare(
        self,
        tenant: str,
        request: Input,
        public_prefixes: Sequence[bytes],
        limit: int = NO_LIMIT,
        tenants_memory: TenantMemory | None = None,
        *,
        shares_instructions: bool = True,
        finds_hints: bool = False,
    ) -> Prompt:
        """Tokenises an input, divides it into spans, and hashes it. Safe on any thread.

        With a memory, it works only on what the namespace's earlier inputs did not have. Without
        `shares_instructions`, all of an end user's input is that user's. With `finds_hints`, a
        chat's prompt also says where snapshots would serve later requests.
        Raises Refusal for a bad input, or one that is far over `limit` tokens.
        """
        scope_id, size = self.scope_id(tenant, request), self.block_size
        if isinstance(request, pb.GenerateRequest) and request.bypass_cache:
            return Prompt(self.tokenize(request, limit), scope_id)
        key = hashing.namespace_key(self._secret, tenant, scope_of(request), self._model, size)
        user_key = (
            hashing.user_key(key, request.user, request.user_qualifier) if request.user else b""
        )
        own_memory = tenants_memory and tenants_memory.within(user_key or key)
        source = InputTokens(request, self.tokenizer, own_memory, finds_history=finds_hints)
        tokens, stride = source.tokenize(limit), size * TOKEN_BYTES

        keep_seconds, instruction_seconds = _lifetimes(request)
        is_split = bool(user_key) and shares_instructions
        num_instruction_blocks, hints = 0, None
        if is_split or instruction_seconds or finds_hints:
            memory = tenants_memory and tenants_memory.within(key)
            count = count_instruction_tokens(request, tokens, self.tokenizer, memory, limit)
            num_instruction_blocks = count // size
            if finds_hints and request.messages:
                hints = Hints(count, source.history_tokens, request.messages[-1].role == "user")
        num_shared = num_instruction_blocks if is_split else 0
        if isinstance(request, pb.WarmRequest) and 0 < num_shared == len(tokens) // stride:
            # It warms only instructions. Their one pin must outlast a purge of this user.
            scope_id, user_key, num_shared = scopes.outer_scope(scope_id), b"", 0

        num_public = max((common_length(tokens, p) // stride for p in public_prefixes), default=0)
        spans = hashing.request_spans(key, num_public, user_key, num_shared)
        hashes, num_repeated = self._hash(request, tokens, spans, source.earlier_prompt)
        kept = Lifetime(num_instruction_blocks, instruction_seconds)
        prompt = Prompt(
            tokens,
            scope_id,
            spans,
            hashes,
            num_repeated_blocks=num_repeated,
            num_shared_blocks=num_shared,
            keep_seconds=keep_seconds,
            kept_instructions=kept if instruction_seconds else None,
            in_memory=request.in_memory,
            hints=hints,
        )
        if prompt.num_tokens <= limit:
            source.remember(prompt)
        return prompt

    def tokenize(self, request: Input, limit: int = NO_LIMIT) -> bytes:
        """Returns the input's packed tokens, without the memory. Raises Refusal."""
        return InputTokens(request, self.tokenizer, None).tokenize(limit)

    def public_tokens(self, prefixes: Sequence[PublicPrefix]) -> dict[str, bytes]:
        """Returns each prefix's whole blocks, which may be none, by name. Raises ConfigError."""
        stride = self.block_size * TOKEN_BYTES
        result = {}
        for prefix in prefixes:
            try:
                messages = [pb.Message(role=m.role, content=m.content) for m in prefix.messages]
                tokens = self.tokenize(pb.WarmRequest(messages=messages))
            except UnicodeError:
                raise ConfigError(f"public prefix {prefix.name!r} has a lone surrogate") from None
            except Refusal as refusal:
                raise ConfigError(f"public prefix {prefix.name!r}: {refusal.message}") from None
            result[prefix.name] = tokens[: len(tokens) // stride * stride]
        return result

    def _hash(
        self, request: Input, tokens: bytes, spans: list[hashing.Span], earlier: Prompt | None
    ) -> tuple[list[bytes], int]:
        """Returns the hashes of the reusable blocks, and how many of them `earlier` had too."""
        stride = self.block_size * TOKEN_BYTES
        num_blocks = len(tokens) // stride  # A warm needs no logits, so it can reuse every block.
        if isinstance(request, pb.GenerateRequest):
            num_blocks = hashing.reusable_blocks(len(tokens) // TOKEN_BYTES, self.block_size)
        known: Sequence[bytes] = ()
        if earlier and earlier.spans == spans:
            num_common = common_length(tokens, earlier.tokens) // stride
            known = earlier.hashes[: min(num_blocks, num_common)]
        inline.spend((num_blocks - len(known)) * _COST_IN_BYTES)
        hashes = hashing.chain_spans(spans, tokens[: num_blocks * stride], self.block_size, known)
        return hashes, len(known)


def _lifetimes(request: Input) -> tuple[int, int]:
    """Returns the seconds to keep the whole input, and its instructions if that is longer."""
    leading = leading_messages(request)
    later = islice(request.messages, len(leading), None)
    whole, instructions = _longest([request], later), _longest(request.tools, leading)
    return whole, instructions if instructions > whole else 0


def _longest(*parts: Iterable[Input | pb.Message | pb.Tool]) -> int:
    seconds = map(attrgetter("keep_seconds"), chain(*parts))
    return int(min(max(seconds, default=0), MAX_KEEP_SECONDS))
