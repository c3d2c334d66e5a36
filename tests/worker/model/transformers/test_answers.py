"""The transformers decoder against eager `transformers`, with prompts longer than any window."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefixgate_worker.model.layers import Window
from prefixgate_worker.model.transformers import pages, swaps
from prefixgate_worker.model.transformers.decoder import TransformersDecoder
from tests.support.checkpoints import CURRENT_FAMILIES, make_checkpoint, make_tiny
from tests.support.reference import Reference
from tests.support.tiny_configs import WINDOW
from tests.worker.model.driver import (
    Request,
    largest_error,
    poisoned_runner,
    random_tokens,
    recompiled,
    run,
    varied_requests,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def load(folder, **settings):
    return poisoned_runner(folder, **{"decoder": "transformers", "num_blocks": 64} | settings)


def assert_right(runner, folder):
    assert largest_error(Reference(folder), varied_requests(runner)) <= 1e-3


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_cold_warm_chunked_and_batched(tiny_of, family):
    runner = load(tiny_of(family))
    assert runner.backend.name == "cpu" and runner.decoder.joins_chunks
    assert_right(runner, tiny_of(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "gpt_oss", "gpt2"])
def test_without_a_compiler(tiny_of, family):
    with recompiled(CC="no-such-compiler"):
        runner = load(tiny_of(family))
    assert runner.backend.name == "sdpa"
    assert_right(runner, tiny_of(family))


def test_the_tiny_checkpoints_have_what_they_are_meant_to_test(tiny_of):
    gemma2, gemma4, gpt_oss = (
        load(tiny_of(family)).decoder.layers for family in ("gemma2", "gemma4", "gpt_oss")
    )
    assert {(layer.window, layer.softcap) for layer in gemma2} == {(Window(WINDOW), 2), (None, 2)}
    assert [(x.kv_index, x.heads.size) for x in gemma4] == [(0, 16), (1, 32), (0, 16), (1, 32)]
    assert all(layer.sinks is not None for layer in gpt_oss)


def test_a_block_holds_shared_kv_once_and_is_erased_in_every_shape(tmp_path):
    """A window that spans the context is no window, so these layers' KV is all in blocks."""
    runner = load(make_tiny(tmp_path, "gemma4_text", sliding_window=256))
    assert runner.block_bytes == 16 * (2 * 2 * 16 + 2 * 2 * 32) * 4
    run(runner, Request(random_tokens(32), [0, 1], max_tokens=1))
    runner.zero([1])
    held = [[bool(part.any()) for part in runner.tiers.block(i)] for i in (0, 1)]
    assert held == [[True, True], [False, False]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("qwen2_moe", {}),  # Only its mask has the window.
        ("deepseek_v3", {}),  # Its values are narrower than its keys.
        ("mixtral", {"output_router_logits": True}),
        (
            "hunyuan_v1_dense",
            {"rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
        ),
        ("roberta", {}),  # Its positions start at 1.
        ("mistral3", {}),  # transformers does not list it as causal.
    ],
    ids=str,
)
def test_other_kinds_of_model(tmp_path, family, overrides):
    folder = make_tiny(tmp_path, family, **overrides)
    assert_right(load(folder), folder)


@pytest.mark.parametrize(
    ("family", "overrides"), [("bart", {}), ("llama4_text", {"floor_scale": 100})], ids=str
)
def test_a_model_that_counts_from_its_cache_takes_one_chunk_at_a_time(tmp_path, family, overrides):
    """Llama 4 does so only from `floor_scale` on, which the trial's prompts never reach."""
    runner = load(make_tiny(tmp_path, family, **overrides))
    assert not runner.decoder.joins_chunks
    assert_right(runner, tmp_path)


def test_static_yarn_is_served_over_its_stretched_length(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3", rope_parameters=YARN, max_position_embeddings=64)
    runner = load(folder, decoder="auto")
    assert isinstance(runner.decoder, TransformersDecoder) and runner.context_tokens == 256
    assert_right(runner, folder)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_of_other_types_in_shards(tmp_path, dtype):
    folder = make_checkpoint(tmp_path, "smollm2", dtype=dtype, sharded=True)
    assert_right(load(folder), folder)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_half_precision_stays_near(tiny_of, family, dtype):
    runner = load(tiny_of(family), dtype=dtype)
    assert runner.block(0).dtype == getattr(torch, dtype)
    assert largest_error(Reference(tiny_of(family)), varied_requests(runner)) < 0.5


def test_mxfp4_experts_answer_as_their_values_do(tmp_path):
    plain, packed = (make_tiny(tmp_path / n, "gpt_oss", intermediate_size=32) for n in "ab")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = {k: v.clone() for k, v in load_file(plain / "model.safetensors").items()}
    quantised, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = quantised.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-5, -2, codes.shape[:3], generator=generator)
        numbers = torch.cat([values, -values])[codes] * 2.0 ** exponents[..., None]
        tensors[name] = numbers.flatten(2).mT.contiguous().bfloat16()
        quantised[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        quantised[f"{name}_scales"] = (exponents + 127).byte()
    save_file(tensors, plain / "model.safetensors")
    save_file(quantised, packed / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (packed / "config.json").write_text(json.dumps(config))
    assert_right(load(packed), plain)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "gpt2"])
def test_the_files_are_not_needed_once_loaded(tiny_of, tmp_path, family):
    runner, path = load(make_tiny(tmp_path, family)), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_right(runner, tiny_of(family))


def test_a_large_table_keeps_its_type_though_it_has_fewer_rows_than_the_vocabulary(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(swaps, "_SMALL_TABLE_BYTES", 10_000)
    monkeypatch.setattr(pages, "_PIECE_BYTES", 10_000)
    runner = load(
        make_tiny(tmp_path, "gemma3n_text", vocab_size=270, vocab_size_per_layer_input=269)
    )
    assert not any(runner.decoder._caller.model.model.embed_tokens_per_layer.weight.stride())
    assert_right(runner, tmp_path)


def test_a_llamas_small_operations_are_swapped(folder_of):
    """A swap that no longer applies would only be slower, and so fail no other test."""
    runner = load(folder_of("llama"))
    with torch.profiler.profile() as profile:
        run(runner, Request([5], [0], max_tokens=1))
    ran = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "roll" in ran and ran.isdisjoint({"linear", "rsqrt", "silu", "neg"})


def test_no_matrix_is_kept_in_float32_and_the_vision_tower_is_freed(tiny_of):
    model = load(tiny_of("gemma3")).decoder._caller.model
    held = [name for name, p in model.named_parameters() if p.dim() > 1 and any(p.stride())]
    assert held == ["model.multi_modal_projector.mm_input_projection_weight"]
