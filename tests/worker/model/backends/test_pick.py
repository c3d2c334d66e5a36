"""Fast paths serve only where they work, and answers stay right where they do not."""

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.backends.cpu import products, rowwise
from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.native.decoder import Layer
from tests.support.reference import Reference
from tests.worker.model.driver import (
    Request,
    assert_answers_match,
    check_overflow_is_contained,
    poisoned_runner,
    random_tokens,
    recompiled,
    run,
)


def assert_falls_back(folder, reason):
    with capture_logs() as logs:
        runner = poisoned_runner(folder)
    assert runner.backend.name == "sdpa" and not runner.is_exact
    (error,) = [log for log in logs if log["log_level"] == "error"]
    assert reason in error["reason"]
    requests = Request(random_tokens(70), [9, 2, 3, 7, 0]), Request(random_tokens(5), [1])
    assert_answers_match(Reference(folder), run(runner, *requests, chunk_tokens=30))


@pytest.mark.parametrize("softcap", [None, 50.0])
@pytest.mark.parametrize("heads", [slice(6, 8), slice(8, 10)], ids=["keys", "values"])
def test_the_fallback_keeps_an_overflow_from_the_rows_before_it(heads, softcap):
    check_overflow_is_contained(TorchBackend(torch.float32, torch.device("cpu")), heads, softcap)


@pytest.mark.parametrize("block_size", [1, 16, 1000])
def test_the_cpu_path_passes_its_own_check(folder_of, block_size):
    runner = poisoned_runner(folder_of("smollm2"), block_size=block_size, num_blocks=1)
    assert runner.backend.name == "cpu"


@pytest.mark.parametrize(
    ("dtype", "backend", "expected"),
    [("float32", "cpu", [10, 0, 1]), ("bfloat16", "sdpa", [10, 0, 5, 1])],
)
def test_each_backend_runs_the_decoders_own_layers(
    folder_of, monkeypatch, dtype, backend, expected
):
    runner, forward, rows = poisoned_runner(folder_of("llama"), dtype=dtype), Layer.forward, []

    def counted(*args):
        rows.append(len(out := forward(*args)))
        return out

    monkeypatch.setattr(Layer, "forward", counted)
    run(runner, Request(random_tokens(15), [0], max_tokens=1), chunk_tokens=10)
    # The last of the two layers computes only the row that is sampled. The C backend replays
    # what it recorded of the first.
    assert (runner.backend.name, rows) == (backend, expected)


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_attention_that_is_wrong_is_replaced(folder_of, monkeypatch, factor):
    attend = CpuAttention.__call__
    monkeypatch.setattr(CpuAttention, "__call__", lambda *args: attend(*args) * factor)
    assert_falls_back(folder_of("llama"), "its attention on")


@pytest.mark.parametrize(
    ("owner", "name", "operation"),
    [
        (rowwise.SiluGate, "__call__", "gate"),
        (rowwise.RmsNorm, "__call__", "norm"),
        (products.PackedLinear, "__call__", "product"),
    ],
)
def test_any_other_operation_that_is_wrong_is_replaced(
    folder_of, monkeypatch, owner, name, operation
):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: right(*args, **named) * 1.001)
    assert_falls_back(folder_of("llama"), f"its {operation} differs")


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
    cuda = pytest.importorskip("prefixgate_worker.model.backends.cuda.backend")
    backend = cuda.CudaBackend(torch.float32, torch.device("cpu"))
    monkeypatch.setattr(pick, "CpuBackend", lambda: backend)
    assert_falls_back(folder_of("llama"), "Error")
