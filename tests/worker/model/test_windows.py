"""Layers with a sliding window keep their KV in pages, and need only the window's."""

from dataclasses import replace

import pytest
import torch

from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.layout import Layout
from prefixgate_worker.model.windows import SHIFT_TOKENS
from prefixgate_worker.runner import Chunk, StateShape, StateTable
from tests.support.checkpoints import make_tiny
from tests.support.reference import Reference
from tests.worker.model.driver import Request, largest_error, poisoned_runner, random_tokens, run
from tests.worker.model.served import answers_after, varied_answers

LONG = 2 * SHIFT_TOKENS + 100
FIVE_TO_ONE = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}


def long_requests(runner):
    """One whole, and then two beside each other whose windows sort in the other order."""
    prompt, count = random_tokens(LONG), LONG // 16 + 2
    blocks = [range(n * count, (n + 1) * count) for n in range(3)]
    whole = run(runner, Request(prompt, blocks[0]))
    warm = Request(prompt, [*blocks[0][:31], *blocks[1][31:]], cached=31 * 16)
    return [*whole, *run(runner, Request(prompt, blocks[2]), warm, chunk_tokens=101)]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma3_text", FIVE_TO_ONE | {"sliding_window": 40}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gemma2", {"sliding_window": 600}),
                ("gemma3n_text", {}),
                ("gemma4_text", FIVE_TO_ONE | {"num_kv_shared_layers": 0}),
                ("gemma4_text", {}),
                ("gpt_oss", {"sliding_window": 33}),
                ("llama4_text", {"attention_chunk_size": 64}),
                ("llama4_text", {"attention_chunk_size": 20}),
            ]
        ),
    ],
    ids=str,
)
def test_answers_are_right_where_the_windows_shift(tmp_path, family, overrides):
    folder = make_tiny(tmp_path, family, context_tokens=2048, **overrides)
    runner = poisoned_runner(folder, num_blocks=1500)
    assert runner.state_shape.window_pages
    requests = long_requests(runner)
    assert largest_error(Reference(folder), requests) <= 1e-3
    if family in ("gemma2", "gemma3_text"):
        assert runner.is_exact and len({tuple(each.logprobs) for each in requests}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"kv_dtype": "float16"}], ids=str)
def test_an_engine_may_give_up_the_pages_before_the_window(tmp_path, settings):
    folder = make_tiny(tmp_path, "gemma3_text", context_tokens=2048, **FIVE_TO_ONE)
    runner = poisoned_runner(folder, **settings)
    answers = [*varied_answers(runner), *answers_after(runner, 1200)]
    assert largest_error(Reference(folder), answers) <= (1e-2 if settings else 1e-3)


def test_a_page_outside_the_memory_is_refused(tiny_of):
    runner = poisoned_runner(tiny_of("gemma2"), num_blocks=2)
    chunk = Chunk([5], 0, [0], None, state=StateTable(window=[[runner.num_blocks]]))
    with pytest.raises(IndexError, match="a page lies outside"):
        runner.step([chunk])


def shape_of(full, windowed, window=512):
    layers = [AttentionLayer.plain(0, heads) for heads in full]
    layers += [AttentionLayer.plain(0, heads, window) for heads in windowed]
    numbered = [replace(layer, kv_index=index) for index, layer in enumerate(layers)]
    return Layout(numbered, 16, torch.float32, trims_windows=True).state_shape


def test_windows_take_the_fewest_pages_that_hold_them():
    narrow, wide = Heads(4, 1, 256), Heads(4, 1, 512)
    assert shape_of([narrow] * 4, [narrow] * 22) == StateShape(0, 6, 32)  # Gemma 3 1B
    assert shape_of([wide] * 3, [narrow] * 12) == StateShape(0, 2, 32)


def test_windows_that_fit_no_page_keep_all_their_kv_in_blocks():
    assert not any(shape_of([], [Heads(4, 2, 64)] * 4))
    assert not any(shape_of([Heads(4, 2, 64)] * 2, [Heads(4, 2, 48)] * 2))
    assert not any(shape_of([Heads(4, 1, 64)], [Heads(4, 2, 64)] * 2))
