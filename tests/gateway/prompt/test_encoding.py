import time
from os.path import commonprefix

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from prefixgate_gateway.model.encoders import _cut_points
from prefixgate_gateway.prompt.encoding import EncodedText, common_length, encode
from prefixgate_gateway.prompt.memory import PromptMemory

PIECES = [
    "<|im_start|>",
    "<|im_end|>",
    "<s>",
    "</s>",
    "<",
    "<|im",
    " ",
    "\n",
    "a",
    " a",
    "한",
    "a b " * 80,
]
RULES = "<|im_start|>system\n" + "Be brief. " * 60
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


def new_memory():
    return PromptMemory(1 << 20).of("a", time.monotonic()).within(b"key")


@settings(max_examples=200)
@given(TEXTS, TEXTS, TEXTS)
def test_it_gives_the_tokens_of_one_whole_encode(tokenizer, shared, first, second):
    assert len(tokenizer.split("a<|im_end|>a</s>a")) == 2
    marked, memory = tokenizer.template.control.marked, new_memory()
    for encoder, spell in (
        (tokenizer, str),
        (tokenizer.chat_encoder, str),
        (tokenizer.chat_encoder, marked),
    ):
        encoded = EncodedText()
        for text in shared + first, shared + second, shared, shared + first + second:
            encoded = encode(encoder, spell(text), encoded, memory)
            assert encoded.tokens == encoder.encode(spell(text))
    assert tokenizer.chat_encoder.encode(marked(shared)) == tokenizer.encode(shared)


@given(st.text("ab한"), st.text("ab한"), st.text("ab한"))
def test_the_common_length_is_that_of_the_longest_common_prefix(shared, first, second):
    texts = [shared + first, shared + second]
    assert common_length(*texts) == len(commonprefix(texts))  # noqa: RUF071


@pytest.mark.parametrize(
    "other",
    [
        AddedToken("x<", normalized=False),
        AddedToken("[m]", lstrip=True),
        AddedToken("word", single_word=True),
    ],
)
def test_no_cut_is_made_where_another_token_could_reach_across_it(other):
    marker = AddedToken("<a>", normalized=False)
    assert _cut_points([marker]).search("x<a>")
    pattern = _cut_points([marker, other])
    assert not (pattern and pattern.search("y<a>"))


def test_a_long_piece_is_not_encoded_again_wherever_it_stands(real_tokenizer, monkeypatch):
    memory, seen, encode_each = new_memory(), [], real_tokenizer.encode_each
    monkeypatch.setattr(real_tokenizer, "encode_each", lambda t: seen.extend(t) or encode_each(t))
    for text in f"{RULES}<|im_end|>one", f"two{RULES}<|im_end|>three":
        encode(real_tokenizer, text, EncodedText(), memory)
    assert seen.count(RULES) == 1


def test_a_trimmed_text_takes_its_pieces_from_the_earlier_one(real_tokenizer, monkeypatch):
    tokenizer = real_tokenizer
    turns = [f"<|im_start|>user\nQuestion {i}" for i in range(20)]
    earlier = encode(tokenizer, "".join(turns), EncodedText(), None)
    text, seen, encode_each = "".join([*turns[2:], "<|im_end|>"]), [], tokenizer.encode_each
    expected = tokenizer.encode(text)
    monkeypatch.setattr(tokenizer, "encode_each", lambda t: seen.extend(t) or encode_each(t))
    assert encode(tokenizer, text, earlier, None).tokens == expected
    assert "Question" not in "".join(seen)
