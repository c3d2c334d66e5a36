"""Writes log-probabilities. Their lists are iterators, so a long answer's are never all held."""

import itertools
from collections.abc import Iterator

import msgspec

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.http.fields import Json
from prefixgate_gateway.model.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's for an impossible token, as JSON has no infinity
_NO_TOP = pb.TopLogprobs()
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

_Scored = tuple[int, float]  # a token's id and its log-probability


class _Entry(msgspec.Struct, gc=False, omit_defaults=True):
    """A token in a chat's `logprobs`. A struct is built and encoded faster than a dict."""

    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: "list[_Entry] | None" = None


class Logprobs:
    """Writes the log-probabilities of one request's answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = tokenizer.token_bytes

    def in_chat(self, delta: pb.GenerateResponse) -> Json:
        return {"content": itertools.starmap(self._in_chat, _positions(delta)), "refusal": None}

    def in_completion(self, delta: pb.GenerateResponse, offset: int, has_top: bool) -> Json:
        """Returns a completion's `logprobs`.

        `offset` counts the characters before its first token.
        """
        tops = (self._by_name([*top_tokens, chosen]) for chosen, top_tokens in _positions(delta))
        offsets = itertools.accumulate(map(self._num_chars, delta.token_ids), initial=offset)
        return {
            "tokens": map(self._name, delta.token_ids),
            "token_logprobs": map(_finite, delta.logprobs),
            "top_logprobs": tops if has_top else None,
            "text_offset": itertools.islice(offsets, len(delta.token_ids)),
        }

    def num_chars(self, delta: pb.GenerateResponse) -> int:
        return sum(map(self._num_chars, delta.token_ids))

    def _num_chars(self, token_id: int) -> int:
        """Returns the number of characters that start in the token."""
        return len(self._bytes[token_id].translate(None, _CONTINUATION_BYTES))

    def _in_chat(self, chosen: _Scored, top_tokens: Iterator[_Scored]) -> _Entry:
        table = self._bytes
        entry, *top = [
            _Entry(
                (data := table[token_id]).decode("utf-8", "replace"),
                logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB,
                [*data],
            )
            for token_id, logprob in (chosen, *top_tokens)
        ]
        entry.top_logprobs = top
        return entry

    def _by_name(self, tokens: list[_Scored]) -> dict[str, float]:
        result: dict[str, float] = {}
        for token_id, logprob in tokens:
            result.setdefault(self._name(token_id), _finite(logprob))
        return result

    def _name(self, token_id: int) -> str:
        """Returns a token's text, or its escaped bytes if they are not whole characters.

        A completion has no field for bytes, and its tokens' names are keys, which must differ.
        """
        data = self._bytes[token_id]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _positions(delta: pb.GenerateResponse) -> Iterator[tuple[_Scored, Iterator[_Scored]]]:
    """Yields each chosen token and the likeliest ones, as ids with their log-probabilities."""
    chosen = zip(delta.token_ids[:], delta.logprobs[:], strict=True)
    for pair, top in zip(chosen, delta.top_logprobs[:] or itertools.repeat(_NO_TOP), strict=False):
        yield pair, zip(top.token_ids[:], top.logprobs[:], strict=True)


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
