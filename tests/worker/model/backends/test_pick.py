"""Fast paths serve only where they work, and answers stay right where they do not."""

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.backends.cpu import dense
from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.torch import linear
from tests.support.reference import Reference
from tests.worker.model.driver import (
    Request,
    assert_answers_match,
    poisoned_runner,
    random_tokens,
    recompiled,
    run,
)


def assert_falls_back(folder, reason):
    with capture_logs() as logs:
        runner = poisoned_runner(folder)
    assert runner.backend.name == "sdpa"
    (error,) = [log for log in logs if log["log_level"] == "error"]
    assert reason in error["reason"]
    requests = Request(random_tokens(70), [9, 2, 3, 7, 0]), Request(random_tokens(5), [1])
    assert_answers_match(Reference(folder), run(runner, *requests, chunk_tokens=30))


@pytest.mark.parametrize("block_size", [1, 16, 1000])
def test_the_cpu_path_passes_its_own_check(folder_of, block_size):
    runner = poisoned_runner(folder_of("smollm2"), block_size=block_size, num_blocks=1)
    assert runner.backend.name == "cpu"


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_attention_that_is_wrong_is_replaced(folder_of, monkeypatch, factor):
    attend = CpuAttention.__call__
    monkeypatch.setattr(CpuAttention, "__call__", lambda *args: attend(*args) * factor)
    assert_falls_back(folder_of("llama"), "differs from SDPA")


def test_a_layer_that_is_wrong_is_replaced(folder_of, monkeypatch):
    monkeypatch.setattr(dense, "silu_gate", lambda out, gate_up: out.zero_())
    assert_falls_back(folder_of("llama"), "layer differs")


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"CC": "no-such-compiler"}, "no-such-compiler is not installed: install gcc, or set CC"),
        ({"CC": "cc --no-such-flag"}, "--no-such-flag"),
        ({"CC": "'cc"}, "No closing quotation"),
    ],
)
def test_without_a_compiler_that_works_torch_does_it_all(folder_of, environment, reason):
    with recompiled(**environment):
        assert_falls_back(folder_of("llama"), reason)


def test_triton_that_cannot_run_is_replaced(folder_of, monkeypatch):
    monkeypatch.setattr(pick, "cpu_backend", pick.triton_backend)
    assert_falls_back(folder_of("llama"), "Error")


def missing_packer(weight, bias):
    raise RuntimeError("no such operator")


def wrong_packer(weight, bias):
    return lambda x: x @ weight.T


@pytest.mark.parametrize("packer", [missing_packer, wrong_packer])
@pytest.mark.parametrize("num_broken", [1, 2, 3])
def test_packed_weights_that_do_not_work_are_replaced(folder_of, monkeypatch, packer, num_broken):
    for name in ["PackedLinear", "_fbgemm_float16", "_onednn_float32"][:num_broken]:
        monkeypatch.setattr(linear, name, packer)
    requests = run(poisoned_runner(folder_of("qwen2")), Request(random_tokens(40), range(3)))
    assert_answers_match(Reference(folder_of("qwen2")), requests)


@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_kernel", [True, False])
def test_products_keep_float32_accuracy_in_parts_too(monkeypatch, scale, stored, has_kernel):
    if not has_kernel:  # bfloat16 weights are then held as float16, where they fit.
        monkeypatch.setattr(linear, "PackedLinear", missing_packer)
    monkeypatch.setattr(linear, "_PART_WEIGHTS", 64 * 30)
    weight, bias = (torch.randn(100, 64) * scale).to(stored), torch.randn(100) * scale
    x = torch.randn(5, 64)
    expected = x.double() @ weight.double().T + bias
    error = linear.make_linear(weight, bias, torch.float32)(x) - expected
    assert error.norm() < 1e-5 * expected.norm()
