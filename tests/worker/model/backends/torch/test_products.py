"""Products on half-precision weights keep float32's accuracy."""

import pytest
import torch

from prefixgate_worker.model.backends.torch import products


@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_products_keep_float32_accuracy_in_parts_too(monkeypatch, scale, stored):
    monkeypatch.setattr(products, "_WIDENED_WEIGHTS", 64 * 30)
    weight, bias = (torch.randn(100, 64) * scale).to(stored), torch.randn(100) * scale
    x = torch.randn(5, 64)
    expected = x.double() @ weight.double().T + bias
    error = products.make_product(weight, bias, torch.float32)(x) - expected
    assert error.norm() < 1e-5 * expected.norm()
