"""A model that the cache would make wrong is refused at load, with the reason."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.llama import modeling_llama

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.backends.torch.recurrence import TorchRecurrence
from prefixgate_worker.model.transformers import mixers, survey, swaps
from tests.support.checkpoints import make_tiny
from tests.worker.model.driver import poisoned_runner

HIDDEN_STATE = "by another way than attention .* a state that the cache does not hold"
PHIMOE_ROPE = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 200}


def assert_refused(folder, reason, **settings):
    with pytest.raises(ConfigError, match=reason):
        poisoned_runner(folder, decoder="transformers", num_blocks=1, **settings)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("minimax", {}, HIDDEN_STATE),
        ("recurrent_gemma", {}, HIDDEN_STATE),
        ("zaya", {}, HIDDEN_STATE),
        ("deepseek_v32", {}, "its indexed_attention layers are of an unknown kind"),
        ("bloom", {}, "no attention that goes through transformers' AttentionInterface"),
        ("paligemma", {}, "attend in both directions"),
        ("doge", {}, "an attention mask of its own"),
        ("falcon", {"alibi": True}, "an attention mask of its own"),
        ("bert", {"is_decoder": False}, "mask"),
        # It rescales every rotation once a request passes that length.
        (
            "phimoe",
            {"rope_parameters": PHIMOE_ROPE | {"short_mscale": 1.0, "long_mscale": 1.2}},
            "depend on a request's total length",
        ),
    ],
    ids=str,
)
def test_a_family_is_refused_by_name(tmp_path, family, overrides, reason):
    folder = make_tiny(tmp_path, family, **overrides)
    assert_refused(folder, f"^model type {family} cannot be served: .*{reason}")


def test_a_convolution_that_bypasses_the_hooks_is_found(tiny_of, monkeypatch):
    monkeypatch.setattr(mixers, "current_hooks", lambda: None)
    assert_refused(tiny_of("lfm2"), HIDDEN_STATE)


def test_an_unknown_argument_of_a_convolution_is_refused(tiny_of, monkeypatch):
    forward = partial(modeling_lfm2.causal_conv1d_forward, stride=2)
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_forward", forward)
    assert_refused(tiny_of("lfm2"), "its convolution takes an unknown stride")


def test_the_trial_finds_a_scan_that_forgets_too_fast(tiny_of, monkeypatch):
    """No row alone shows it, and the kernels agree with the torch backend's."""
    inputs = mixers.ScanInputs
    monkeypatch.setattr(
        mixers, "ScanInputs", lambda q, k, v, log, beta: inputs(q, k, v, 1.5 * log, beta)
    )
    assert_refused(tiny_of("qwen3_5_text"), "in a trial in float32")


def test_the_trial_resumes_from_a_snapshot(tiny_of, monkeypatch):
    write = TorchRecurrence._write

    def skip_snapshots(recurrence, layer, table, state):
        plan = recurrence._plan
        if table in [plan.stops[chunk[-1] - 1].target for chunk in plan.chunks]:
            write(recurrence, layer, table, state)

    monkeypatch.setattr(TorchRecurrence, "_write", skip_snapshots)
    assert_refused(tiny_of("qwen3_5_text"), "in a trial in float32")


def test_an_unknown_argument_of_attention_is_refused(folder_of, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *a, **k: forward(*a, **k, slopes=1)
    )
    assert_refused(folder_of("llama"), "its attention takes an unknown slopes")


@pytest.mark.parametrize(
    "mask", [lambda q, k: (k <= q) & (k > q - 1000), lambda q, k: (k <= q) | (k == q + 1)]
)
def test_an_unknown_mask_is_refused_even_if_it_shows_only_in_long_prompts(
    folder_of, monkeypatch, mask
):
    monkeypatch.setattr(
        "transformers.masking_utils.causal_mask_function", lambda batch, head, q, k: mask(q, k)
    )
    assert_refused(folder_of("llama"), "neither causal nor a window")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_trial_finds_what_only_eager_attention_does(folder_of, monkeypatch, dtype):
    """The fault is below bfloat16's rounding."""
    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama,
        "eager_attention_forward",
        lambda *a, scaling, **k: eager(*a, scaling=scaling * 1.004, **k),
    )
    assert_refused(folder_of("llama"), "in a trial in float32, its logits differed", dtype=dtype)


@pytest.mark.parametrize(
    ("weight", "reason"), [(6e4, "overflows float16; use --dtype"), (1e6, "too large for --dtype")]
)
def test_a_model_that_float16_cannot_hold_is_refused(own_folder, weight, reason):
    tensors = {k: v.clone() for k, v in load_file(own_folder / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.weight"].fill_(weight)
    save_file(tensors, own_folder / "model.safetensors")
    assert_refused(own_folder, reason, dtype="float16")


def test_the_trial_outgrows_a_window_of_any_size(tmp_path, monkeypatch):
    folder, window_of = make_tiny(tmp_path, "mistral", sliding_window=200), survey.window_of
    monkeypatch.setattr(survey, "window_of", lambda *a: window_of(*a)._replace(slides=False))
    assert_refused(folder, "in a trial")


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_the_trial_covers_the_swapped_operations(tiny_of, monkeypatch, factor):
    right = swaps.Experts.__call__
    monkeypatch.setattr(swaps.Experts, "__call__", lambda *a, **k: right(*a, **k) * factor)
    assert_refused(tiny_of("qwen3_moe"), "in a trial")
