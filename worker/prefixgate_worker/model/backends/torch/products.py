"""Matrix products with fixed weights, in the fastest form that keeps their accuracy."""

from collections.abc import Callable
from functools import cache

import structlog
import torch
import torch.nn.functional as F
from torch import Tensor

log = structlog.get_logger()

Product = Callable[[Tensor], Tensor]  # [rows, inputs] -> [rows, outputs]
_Packer = Callable[[Tensor, Tensor | None], Product]

# float16 holds bfloat16 weights exactly, apart from the tiniest. Rounding true float32 weights
# would give 2e-4.
_MAX_FLOAT16_ERROR = 1e-6
# Packing needs float32 copies, so a large matrix is packed in parts of this many weights.
_PART_WEIGHTS = 1 << 25
_WIDENED_WEIGHTS = 1 << 20
_TRIAL_ROWS = [1, 2, 3, 4, 5, 19]  # Each has a kernel of its own.


def make_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """Returns the product with `weight`, [outputs, inputs], for activations of `dtype`."""
    if not packs(weight, dtype):
        return _plain(weight.to(dtype), None if bias is None else bias.to(dtype))
    weights = weight.split(max(1, _PART_WEIGHTS // weight.shape[1]))
    biases = [None] * len(weights) if bias is None else bias.float().split(len(weights[0]))
    parts = [_pack(part.float(), bias) for part, bias in zip(weights, biases, strict=True)]
    if len(parts) == 1:
        return parts[0]
    return lambda x: torch.cat([part(x) for part in parts], dim=-1)


def unpacked_product(weight: Tensor, bias: Tensor | None) -> Product:
    """float32 arithmetic on `weight` where it lies, widened in parts that stay in the cache."""
    parts = weight.split(max(1, _WIDENED_WEIGHTS // weight.shape[1]))

    def product(x: Tensor) -> Tensor:
        out = torch.cat([F.linear(x, part.float()) for part in parts], dim=-1)
        return out if bias is None else out.add_(bias)

    return product


def packs(weight: Tensor, dtype: torch.dtype) -> bool:
    return not weight.is_cuda and dtype == torch.float32


def _pack(weight: Tensor, bias: Tensor | None) -> Product:
    if _fits_float16(weight) and _works(_fbgemm_float16):
        return _fbgemm_float16(weight, bias)
    if _works(_onednn_float32):
        return _onednn_float32(weight, bias)
    return _plain(weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    error = weight.half().float().sub_(weight).norm()
    return bool(error <= _MAX_FLOAT16_ERROR * weight.norm())


def _plain(weight: Tensor, bias: Tensor | None) -> Product:
    return lambda x: F.linear(x, weight, bias)


def _fbgemm_float16(weight: Tensor, bias: Tensor | None) -> Product:
    """float32 arithmetic on weights held as float16, which halves what a decode step reads."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: product(x, packed)


def _onednn_float32(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


@cache
def _works(packer: _Packer) -> bool:
    """These operators are not public API, and some builds lack them."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(72, 40, generator=generator).bfloat16().float()
    bias = torch.randn(72, generator=generator)
    x = torch.randn(sum(_TRIAL_ROWS), 40, generator=generator)
    try:
        product = packer(weight, bias)
        actual = torch.cat([product(rows) for rows in x.split(_TRIAL_ROWS)])
        if torch.allclose(actual, F.linear(x, weight, bias), atol=1e-4):
            return True
        reason = "it gave a wrong product"
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error)
    log.warning("packed weights unavailable", kind=packer.__name__.lstrip("_"), reason=reason)
    return False
