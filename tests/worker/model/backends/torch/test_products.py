"""torch's packed products serve only where they work, and keep float32's accuracy."""

import pytest
import torch

from prefixgate_worker.model.backends.torch import products
from tests.support.checkpoints import make_checkpoint
from tests.support.reference import Reference
from tests.worker.model.driver import (
    Request,
    assert_answers_match,
    poisoned_runner,
    random_tokens,
    run,
)


def missing_packer(weight, bias):
    raise RuntimeError("no such operator")


def wrong_packer(weight, bias):
    return lambda x: x @ weight.T


@pytest.mark.parametrize("packer", [missing_packer, wrong_packer])
@pytest.mark.parametrize("num_broken", [1, 2])
def test_packed_weights_that_do_not_work_are_replaced(tmp_path, monkeypatch, packer, num_broken):
    for name in ["_fbgemm_float16", "_onednn_float32"][:num_broken]:
        monkeypatch.setattr(products, name, packer)
    folder = make_checkpoint(tmp_path, "qwen2", dtype="float16")
    requests = run(poisoned_runner(folder), Request(random_tokens(40), range(3)))
    assert_answers_match(Reference(folder), requests)


@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_products_keep_float32_accuracy_in_parts_too(monkeypatch, scale, stored):
    monkeypatch.setattr(products, "_PART_WEIGHTS", 64 * 30)
    weight, bias = (torch.randn(100, 64) * scale).to(stored), torch.randn(100) * scale
    x = torch.randn(5, 64)
    expected = x.double() @ weight.double().T + bias
    error = products.make_product(weight, bias, torch.float32)(x) - expected
    assert error.norm() < 1e-5 * expected.norm()
