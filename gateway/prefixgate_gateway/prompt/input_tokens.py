"""Turns one input into tokens, going on from the most similar input that its namespace had."""

from typing import NamedTuple

import numpy as np

from prefixgate.internal.cache.hashing import TOKEN_BYTES
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.model.chat_template import TemplateError
from prefixgate_gateway.model.encoders import Encoder, TooManyTokens
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.chat import Chat, EarlierChat
from prefixgate_gateway.prompt.encoding import EncodedText, common_length, encode
from prefixgate_gateway.prompt.memory import Memory, Recalled
from prefixgate_gateway.prompt.prompt import Prompt
from prefixgate_gateway.prompt.template_prefix import continuations
from prefixgate_gateway.request import inline
from prefixgate_gateway.request.refusals import bad_field, context_overflow

# A shorter input is quicker to prepare again than to remember. It is also the size of the items by
# which a raw prompt is looked up.
_ITEM_BYTES = 4096
_HASH_BYTES = 72  # of memory, for each block


class _Earlier(NamedTuple):
    """What the memory keeps of an input."""

    chat: EarlierChat | None
    encoded: EncodedText
    prompt: Prompt | None


class InputTokens:
    def __init__(
        self,
        request: pb.GenerateRequest | pb.WarmRequest,
        tokenizer: Tokenizer,
        memory: Memory | None,
        *,
        finds_history: bool = False,
    ) -> None:
        self.earlier_prompt: Prompt | None = None  # set by `tokenize`
        # Likewise, with `finds_history`: a chat's length without the opening of its answer.
        self.history_tokens = 0
        self._finds_history = finds_history
        self._request = request
        self._tokenizer = tokenizer
        self._memory = memory
        self._recalled: Recalled[_Earlier] | None = None
        self._chat: Chat | None = None
        self._encoded = EncodedText()  # the earlier input's, and then this one's

    def tokenize(self, limit: int) -> bytes:
        """Returns the packed tokens. Raises Refusal for a bad input, or one far over `limit`."""
        if self._request.token_ids:
            return self._given_tokens()
        text = self._request.prompt  # Each reading of a field decodes it again.
        name = "prompt" if text else "messages"
        try:
            tokens = self._text_tokens(text, limit) if text else self._chat_tokens(limit)
        except TemplateError as error:
            raise bad_field("messages", f": {error}") from None
        except TooManyTokens:
            problem = ": the input has more than a request's {context_tokens} tokens"
            raise context_overflow((name,), problem, limit) from None
        if not tokens and (text or isinstance(self._request, pb.GenerateRequest)):
            raise bad_field(name, ": the input has no tokens")
        return self._tokenizer.with_bos(tokens) if text else tokens

    def remember(self, prompt: Prompt) -> None:
        """Keeps the input, and the prompt that was made of its tokens, for later inputs."""
        if not self._recalled:
            return
        chat, num_bytes = self._chat.as_earlier(self._encoded.text) if self._chat else (None, 0)
        num_bytes += self._encoded.num_bytes + _HASH_BYTES * len(prompt.hashes)
        if prompt.tokens is not self._encoded.tokens:
            num_bytes += len(prompt.tokens)
        self._recalled.keep(_Earlier(chat, self._encoded, prompt), num_bytes)

    def _given_tokens(self) -> bytes:
        token_ids = np.asarray(self._request.token_ids, "<u4")
        vocab_size = self._tokenizer.vocab_size
        if (largest := token_ids.max()) >= vocab_size:
            raise bad_field("token_ids", f"has {largest}; ids are below {vocab_size}")
        self._recall_raw(b"token ids", tokens := token_ids.tobytes())
        return tokens

    def _text_tokens(self, text: str, limit: int) -> bytes:
        self._recall_raw(b"text", text)
        return self._encode(self._tokenizer, text, limit)

    def _chat_tokens(self, limit: int) -> bytes:
        request, encoder = self._request, self._tokenizer.chat_encoder
        earlier, num_shared = None, 0
        inline.spend((len(request.messages) + len(request.tools)) * inline.BYTES_PER_KNOWN_ITEM)
        if self._memory and sum(map(len, items := _chat_items(request))) >= _ITEM_BYTES:
            earlier, num_shared = self._use(self._memory.recall(b"messages", items))
        num_shared_messages = num_shared - bool(request.tools)
        self._chat = chat = Chat(request, self._tokenizer, earlier, num_shared_messages)
        if isinstance(request, pb.GenerateRequest):
            tokens = self._encode(encoder, text := chat.text(request), limit)
            if self._finds_history and (opening := chat.opening_in(text)):
                num_bytes = len(tokens) - len(encode(encoder, opening, EncodedText(), None).tokens)
                self.history_tokens = max(0, num_bytes // TOKEN_BYTES)
            return tokens
        # A warm caches the tokens that every continuation starts with. It compares tokens and not
        # text, because the last token may merge with what follows.
        texts = continuations(
            chat.render, chat.turns, request.tools[0].name if request.tools else ""
        )
        tokens, *others = (self._encode(encoder, text, limit) for text in texts)
        for other in others:
            tokens = tokens[: common_length(tokens, other) // TOKEN_BYTES * TOKEN_BYTES]
        return tokens

    def _recall_raw(self, kind: bytes, data: str | bytes) -> None:
        """Finds an earlier raw prompt. Hashes will do, since its tokens are compared later."""
        if self._memory and len(data) >= _ITEM_BYTES:
            starts = range(0, len(data), _ITEM_BYTES)
            self._use(self._memory.recall(kind, (hash(data[i : i + _ITEM_BYTES]) for i in starts)))

    def _use(self, recalled: Recalled[_Earlier]) -> tuple[EarlierChat | None, int]:
        """Goes on from the earlier input. Returns its chat, and how many items it shares."""
        self._recalled = recalled
        chat, self._encoded, self.earlier_prompt = recalled.value or (None, self._encoded, None)
        return chat, recalled.num_shared

    def _encode(self, encoder: Encoder, text: str, limit: int) -> bytes:
        self._encoded = encode(encoder, text, self._encoded, self._memory, limit)
        return self._encoded.tokens


def _chat_items(request: pb.GenerateRequest | pb.WarmRequest) -> list[bytes]:
    """Returns the tools as one item, if there are any, and then each message."""
    items = [message.SerializeToString() for message in request.messages]
    if request.tools:
        # No serialised message starts with a zero, so no message can pass for tools.
        items.insert(0, b"\0" + pb.GenerateRequest(tools=request.tools).SerializeToString())
    return items
