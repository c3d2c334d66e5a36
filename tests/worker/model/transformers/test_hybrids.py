"""Models with a recurrent state, against one eager pass of `transformers`."""

import functools

import pytest
from structlog.testing import capture_logs

from prefixgate_worker.model.backends.cpu.recurrence import CpuRecurrence
from prefixgate_worker.model.recurrent_layers import ConvLayer
from prefixgate_worker.runner import Chunk, StateTable, Stop
from tests.support.checkpoints import HYBRIDS, make_tiny
from tests.support.reference import Reference
from tests.worker.model.driver import (
    GREEDY,
    Request,
    largest_error,
    poisoned_runner,
    random_tokens,
    run,
    varied_requests,
)
from tests.worker.model.served import answers_after, varied_answers


@pytest.fixture(scope="module")
def hybrid_of(tmp_path_factory):
    return functools.cache(lambda kind: HYBRIDS[kind](tmp_path_factory.mktemp(kind)))


def load(folder, **settings):
    return poisoned_runner(folder, **{"num_blocks": 1024} | settings)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_dense_hybrid_is_right_and_exact(hybrid_of, kind):
    runner = load(hybrid_of(kind), exact=True)
    assert runner.decoder.layers and runner.state_shape.state_pages
    requests = varied_requests(runner)
    assert largest_error(Reference(hybrid_of(kind)), requests) <= 1e-3
    for request in requests:
        (cold,) = run(runner, Request(request.prompt, range(100, 120), max_tokens=3))
        assert cold.logprobs == request.logprobs[:3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", HYBRIDS)
def test_it_is_right_behind_an_engine_and_after_a_long_prompt(hybrid_of, kind):
    runner = load(hybrid_of(kind))
    answers = [*varied_answers(runner), *answers_after(runner, 1024)]
    assert largest_error(Reference(hybrid_of(kind)), answers) <= 1e-3


@pytest.mark.parametrize("kind", [kind for kind in HYBRIDS if kind != "conv"])
def test_the_tiny_hybrids_remember_beyond_their_convolutions(hybrid_of, kind):
    """Otherwise a wrong snapshot would fail no test. The KV is the same in both steps."""
    runner, tokens = load(hybrid_of(kind)), random_tokens(60)
    size = runner.state_shape.state_pages
    pages, spare = range(100, 100 + size), range(200, 200 + size)
    runner.step([Chunk(tokens[:20], 0, range(4), None, state=StateTable((), [Stop(20, pages)]))])
    rest = Chunk(tokens[20:], 20, range(4), GREEDY, state=StateTable(pages, [Stop(60, spare)]))
    [[remembering]] = runner.step([rest])
    runner.zero(pages)
    [[forgetful]] = runner.step([rest])
    assert abs(remembering.logprob - forgetful.logprob) > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mamba", {}),  # It has no attention, and states no context.
        ("falcon_mamba", {}),  # Its norms ignore their weights.
        ("zamba", {}),  # It has several scans in a layer.
        ("falcon_h1", {}),  # Each layer has both attention and a scan.
        ("lara_mini", {}),  # It has sliding windows too.
        ("nemotron_h", {}),
        ("qwen3_5", {}),
        ("mamba2", {"time_step_limit": (0.5, 1.0)}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 7}),
        ("bamba", {"hidden_act": "relu"}),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 4}),
    ],
    ids=str,
)
def test_other_kinds_of_hybrid(tmp_path, family, overrides):
    runner = load(make_tiny(tmp_path, family, **overrides))
    assert runner.backend.name == "cpu"
    assert largest_error(Reference(tmp_path), varied_requests(runner)) <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gated_delta", "mamba2", "mamba1"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"kv_dtype": "float16"}, 2e-2), ({"dtype": "bfloat16"}, 0.5)],
    ids=str,
)
def test_the_state_stays_float32_in_a_memory_of_another_type(hybrid_of, kind, settings, tolerance):
    usual, runner = load(hybrid_of(kind)), load(hybrid_of(kind), **settings)
    assert runner.state_shape.state_pages >= 2 * usual.state_shape.state_pages - 1
    assert largest_error(Reference(hybrid_of(kind)), varied_requests(runner)) <= tolerance


@pytest.mark.parametrize("operation", ["conv", "scan"])
def test_a_wrong_kernel_is_found_at_start_and_torch_takes_over(hybrid_of, monkeypatch, operation):
    right = getattr(CpuRecurrence, operation)
    monkeypatch.setattr(CpuRecurrence, operation, lambda *arguments: right(*arguments) * 1.01)
    with capture_logs() as logs:
        runner = load(hybrid_of("mamba2"))
    (error,) = [log for log in logs if log["log_level"] == "error"]
    assert f"its {operation}" in error["reason"] and runner.backend.name == "sdpa"
    assert largest_error(Reference(hybrid_of("mamba2")), varied_requests(runner)) <= 1e-3


def test_another_model_in_the_process_keeps_transformers_own_functions(hybrid_of):
    reference, prompt = Reference(hybrid_of("gated_delta")), random_tokens(9)
    before = reference.generate(prompt, 3)
    for _ in range(2):
        runner = load(hybrid_of("gated_delta"))
    assert reference.generate(prompt, 3) == before
    assert [type(layer) is ConvLayer for layer in runner.decoder.recurrent_layers] == [
        True,
        False,
    ] * 2


def test_only_the_modules_that_need_it_have_torchs_calls_intercepted(hybrid_of):
    """Intercepting more would only be slower, and so fail no other test."""
    model = load(hybrid_of("gated_delta")).decoder._caller.model
    changed = {
        type(module).__name__
        for module in model.modules()
        if getattr(module.forward, "__name__", "") == "even_forward"
    }
    assert changed == {"Qwen3_5GatedDeltaNet", "Qwen3_5RMSNormGated", "SiLUActivation"}
