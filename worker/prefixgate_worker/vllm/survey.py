"""Finds out what a vLLM server is, and refuses one that could not serve rightly and in isolation.

Each function raises ConfigError for a server that must be started otherwise, and Unavailable for
one that does not answer.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import structlog
from llguidance import LLTokenizer
from prometheus_client.parser import text_string_to_metric_families

from prefixgate.internal.config.checkpoint import Checkpoint, canonical_source
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.vllm import completion
from prefixgate_worker.vllm.client import Client, Refused, Usage
from prefixgate_worker.vllm.salts import random_salt
from prefixgate_worker.vllm_plugin.protocol import PATH as _PLUGIN_PATH

PROBE_TOKEN = 7
_CACHE_INFO = "vllm:cache_config_info"
_TEXT = "the quick brown fox names three rivers in europe"
_GRAMMAR = 'start: %json {"const": 7}'
# What models write as they begin to reason. vLLM's reasoning parsers look for these in a prompt.
_REASONING = "<|channel|>analysis<|message|><|channel>[THINK]<seed:think><mm:think><think>"
GRAMMAR_ADVICE = (
    """start vLLM with --structured-outputs-config '{"backend": "guidance", """
    """"enable_in_reasoning": true}'. Its other backends misread our grammars, and its """
    "--reasoning-parser suspends them"
)
# It has several kinds of text, since a fine-tune may have changed only one of them.
_WEIGHTS_TEXT = (
    "User: My order has not arrived. Could you help me, please?\nAssistant: Of course! I am sorry "
    "to hear that. First, check the tracking number.\n\ndef mean(values):\n    return sum(values) "
    "/ len(values)\n\nThe Danube rises in the Black Forest and flows east for 2,850 km. If 3x + 7 "
    "= 22, then x = 5. Le train part à midi. Patients with a fever should rest, and the tenant "
    'shall pay rent monthly. {"name": "search", "arguments": {"query": "weather"}} Once upon a time'
)
_WEIGHTS_TOKENS = 128
_BLOCK_SIZES = ("block_size", "effective_attention_block_size", "mamba_block_size")
_MAX_BLOCK_MULTIPLE = 16
_LOOKAHEAD_TOKENS = 8  # With a draft model, a block's hash covers a few tokens after the block.
_PROBE_BLOCKS = 2  # With some kinds of speculation, vLLM does not reuse a prompt's last.

log = structlog.get_logger()


class Server(NamedTuple):
    model: str  # its name there
    block_size: int  # Its hits are multiples of this, which may be several of its own blocks.
    num_blocks: int
    context_tokens: int
    kv_dtype: str
    has_plugin: bool = False
    has_mamba_layers: bool = False
    keeps_every_state: bool = False  # Its --prefix-cache-retention-interval is None.


class _Plugin(msgspec.Struct):
    block_size: int
    num_blocks: int


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # of a LoRA adapter
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Logprob(msgspec.Struct):
    logprob: float


class _Scored(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None]  # by token id; None for the first token


class _Scores(msgspec.Struct):
    choices: tuple[_Scored]


async def describe(client: Client, model: str, model_name: str | None) -> Server:
    """Returns what the server is. To find that out, it has a stock vLLM compute a few blocks."""
    server = await _read_pages(client, model, model_name)
    with _asking(client, _PLUGIN_PATH):
        try:
            plugin = msgspec.json.decode(await client.fetch(_PLUGIN_PATH), type=_Plugin)
        except Refused as error:
            if error.status != 404:
                raise
        else:
            return server._replace(has_plugin=True, **msgspec.structs.asdict(plugin))
    return server._replace(block_size=await _smallest_hit(client, server))


async def _read_pages(client: Client, model: str, model_name: str | None) -> Server:
    with _asking(client, "/v1/models"):
        listed = msgspec.json.decode(await client.fetch("/v1/models"), type=_Models).data
    card = _find(client, [each for each in listed if not each.parent], model, model_name)
    with _asking(client, "/metrics"):
        lines = (await client.fetch("/metrics")).decode().splitlines()
        page = "\n".join(line for line in lines if line.startswith(_CACHE_INFO))
        caches = [s.labels for f in text_string_to_metric_families(page) for s in f.samples]
        if not caches or not card.max_model_len:
            raise _fault(client, f"reports no {_CACHE_INFO}; start it without --disable-log-stats")
        if len(caches) > 1:
            raise _fault(
                client,
                f"has {len(caches)} caches behind one port; in place of --data-parallel-size, "
                "run several servers, each with a worker",
            )
        [cache] = caches
        if cache["enable_prefix_caching"] != "True":
            raise _fault(client, "caches no prefixes; start it with --enable-prefix-caching")
        sizes = {name: int(cache[name]) for name in _BLOCK_SIZES if cache.get(name, "").isdigit()}
        return Server(
            card.id,
            math.lcm(int(cache["block_size"]), *sizes.values()),
            int(cache["num_gpu_blocks"]) - 1,  # It keeps one as a placeholder.
            card.max_model_len,
            cache["cache_dtype"],
            has_mamba_layers="mamba_block_size" in sizes,
            keeps_every_state=cache.get("prefix_cache_retention_interval", "None") == "None",
        )


async def _smallest_hit(client: Client, server: Server) -> int:
    """Returns the shortest prefix that vLLM reuses, by sending ever longer prompts twice.

    Hits land on a multiple of every cache group's block size, and /metrics names only some.
    """
    size = server.block_size
    beyond = min(_LOOKAHEAD_TOKENS, max(1, size - 1))
    longest = min(_MAX_BLOCK_MULTIPLE * size, server.context_tokens - 1 - beyond)
    for length in range(size, longest + 1, size):
        salt = random_salt()
        await probe(client, server, salt, length + beyond)
        usage = await probe(client, server, salt, length + beyond)
        if not (details := usage.prompt_tokens_details):
            break  # `check_caching` gives the advice.
        if details.cached_tokens >= size:
            return details.cached_tokens // size * size
    return size


def resumes_anywhere(server: Server, checkpoint: Checkpoint) -> bool:
    """Whether vLLM can reuse any prefix of a cached prompt.

    By default it keeps a sliding window or a Mamba state only at the ends of prompts, and where two
    prompts part.
    """
    config: dict[str, Any] = checkpoint.read_json("config.json")
    config |= config.get("text_config") or {}
    window = config.get("sliding_window") or config.get("sliding_window_size")
    has_windows = (
        isinstance(window, int)
        and window < server.context_tokens
        and config.get("use_sliding_window") is not False
        and any("sliding" in str(kind) for kind in config.get("layer_types") or ["sliding"])
    )
    # A Mamba state exists only where a step ended, whatever vLLM is told to keep.
    return not server.has_mamba_layers and (server.keeps_every_state or not has_windows)


async def check_tokenizer(client: Client, server: Server, ours: LLTokenizer) -> None:
    """A name proves little, since vLLM serves a model under any that it is given."""
    ids = await _tokenize(client, server, _TEXT, special=False)
    if max(ids, default=0) >= ours.vocab_size or ours.decode_str(ids).strip() != _TEXT:
        raise _fault(client, f"has another tokenizer for {server.model} than --model has")


async def check_caching(client: Client, server: Server) -> None:
    for _ in range(2):  # The same prompt under two salts.
        details = (await probe(client, server, random_salt())).prompt_tokens_details
        if details is None:
            raise _fault(
                client, "counts no cached tokens; start it with --enable-prompt-tokens-details"
            )
        if details.cached_tokens:
            raise _fault(client, "ignores cache_salt, so tenants would share its cache")


async def probe(client: Client, server: Server, salt: str, length: int = 0) -> Usage:
    """Has vLLM compute a prompt of `length` tokens, or else of a few blocks."""
    length = length or min(_PROBE_BLOCKS * server.block_size + 1, server.context_tokens - 1)
    body = completion.greedy(server.model, [PROBE_TOKEN] * length, salt)
    with _asking(client, "/v1/completions"):
        async with client.complete(body) as stream:
            chunks = [chunk async for chunk in stream]
    if not any(choice.token_ids for chunk in chunks for choice in chunk.choices):
        raise _fault(client, "returns no token ids; it is too old")
    return chunks[-1].usage or Usage()


async def follows_grammars(client: Client, server: Server, ours: LLTokenizer) -> bool:
    """Whether vLLM holds a whole answer to a grammar. If not, give `GRAMMAR_ADVICE`.

    Some reasoning parsers suspend a grammar after any prompt, and some only after one that begins
    to reason. Our grammars cover the reasoning too.
    """
    for prompt in ([PROBE_TOKEN], await _tokenize(client, server, _REASONING, special=False)):
        body = completion.greedy(server.model, prompt[1 - server.context_tokens :], random_salt())
        body["structured_outputs"] = {"grammar": _GRAMMAR}
        try:
            async with client.complete(body) as stream:
                choices = [choice async for chunk in stream for choice in chunk.choices]
        except Refused:
            return False
        if ours.decode_str([t for choice in choices for t in choice.token_ids or ()]) != "7":
            return False
    return True


async def weights_probe(client: Client, server: Server) -> list[float]:
    """Returns the log-probabilities of a fixed text, by which gateways tell weights apart.

    The list is empty if vLLM's settings forbid a prompt's log-probabilities.
    """
    prompt = await _tokenize(client, server, _WEIGHTS_TEXT, special=True)
    prompt = prompt[: min(_WEIGHTS_TOKENS, server.context_tokens - 1)]
    body = completion.greedy(server.model, prompt, random_salt())
    body |= {"stream": False, "stream_options": None, "prompt_logprobs": 0}
    with _asking(client, "/v1/completions"):
        try:
            reply = await client.fetch("/v1/completions", body, seconds=None)
        except Refused as error:
            log.warning("vLLM's weights are not compared", error=error.said or str(error))
            return []
        [scored] = msgspec.json.decode(reply, type=_Scores).choices
        pairs = zip(prompt, scored.prompt_logprobs, strict=True)
        return [listed[token].logprob for token, listed in pairs if listed]


async def _tokenize(client: Client, server: Server, text: str, *, special: bool) -> list[int]:
    """`special` adds the tokens that the model expects around a text, such as its first token."""
    question = {"model": server.model, "prompt": text, "add_special_tokens": special}
    with _asking(client, "/tokenize"):
        return msgspec.json.decode(await client.fetch("/tokenize", question), type=_Tokens).tokens


def other_block_size(url: str, theirs: int, given: int) -> ConfigError:
    return ConfigError(
        f"vLLM at {url} has blocks of {theirs} tokens, not {given}; leave out --block-size"
    )


def _find(client: Client, cards: list[_Model], model: str, model_name: str | None) -> _Model:
    ours = {canonical_source(model), model_name}
    for card in cards:
        if ours & {canonical_source(card.id), canonical_source(card.root or card.id)}:
            return card
    theirs = ", ".join(dict.fromkeys(card.root or card.id for card in cards)) or "no model"
    raise _fault(
        client,
        f"serves {theirs}, not {model}; give both the same model, "
        "or give its --served-model-name as --model-name",
    )


@contextlib.contextmanager
def _asking(client: Client, path: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status in (401, 403):
            raise _fault(client, "wants its API key; give that as --vllm-api-key") from None
        raise _fault(client, f"answers {path} with {error} {error.said}".strip()) from None
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise _fault(client, f"answers {path} in an unknown form: {error!r}") from None


def _fault(client: Client, what: str) -> ConfigError:
    return ConfigError(f"vLLM at {client.url} {what}")
