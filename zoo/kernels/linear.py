"""Selects the fastest implementation of `F.linear` for a floating-point weight."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels.compiler import can_use_cpu_kernel
from zoo.kernels.gemm import compute_gemm, supports_gemm
from zoo.kernels.target import get_host_target
from zoo.kernels.vector_math import STORAGE_TYPES
lazy from zoo.kernels.blocked_gemm import compute_blocked_gemm
lazy from zoo.kernels.large_linear import LargeLinear, prefers_blocked_gemm

MAX_KERNEL_ROWS = 64  # With more rows, a blocked multiplication is faster.
MIN_LARGE_PRODUCTS = 2**20
MIN_AVX2_TRAINING_PRODUCTS = 2**27  # Below this, the backward pass's transposing costs what the kernel saves.
WIDENED_ELEMENTS = 2**22  # Weights that are converted to float32 at a time.


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, widen: bool = False) -> Tensor:
    """Return `F.linear(x, weight, bias)`. With `widen`, a 16-bit `weight` acts as its float32 copy would."""
    if not _are_plain_cpu_operands(x, weight, bias, torch.float32 if widen else weight.dtype):
        return F.linear(x, weight.float() if widen else weight, bias)

    row_count = x.numel() // x.shape[-1]
    if row_count <= MAX_KERNEL_ROWS and supports_gemm(weight) and not torch.is_grad_enabled():
        if x.dtype is torch.float32:  # The usual case. Even a conversion that does nothing takes microseconds.
            return compute_gemm(x.contiguous(), weight, bias if bias is None or bias.dtype is x.dtype else bias.float())
        return compute_gemm(x.float().contiguous(), weight, None if bias is None else bias.float()).to(x.dtype)
    if weight.dtype is torch.float32:
        return _compute_blas_linear(x, weight, bias)
    if not widen and _has_native_arithmetic(weight.dtype):
        return F.linear(x, weight, bias)
    bias = None if bias is None else bias.float()
    if not torch.is_grad_enabled() and prefers_blocked_gemm(row_count, *weight.shape):
        return compute_blocked_gemm(x.float().contiguous(), weight, bias).to(x.dtype)
    return _compute_widened_linear(x.float(), weight, bias).to(x.dtype)


def _are_plain_cpu_operands(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Return false also for invalid shapes, so that torch reports them."""
    if not (can_use_cpu_kernel(x) and x.dtype is dtype and dtype in STORAGE_TYPES and x.numel()):
        return False
    if not (type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.is_contiguous()):
        return False
    weight_shape = weight.shape
    if len(weight_shape) != 2 or x.ndim == 0 or x.shape[-1] != weight_shape[1]:
        return False
    return bias is None or (bias.shape == (weight_shape[0],) and bias.is_cpu and bias.is_contiguous())


def _compute_blas_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    target = get_host_target()
    min_products = MIN_AVX2_TRAINING_PRODUCTS if target.lanes == 8 and torch.is_grad_enabled() else MIN_LARGE_PRODUCTS
    is_large = x.ndim > 1 and x.numel() * len(weight) > min_products
    if is_large and target.is_amd and (bias is None or bias.dtype is torch.float32):
        return LargeLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _compute_widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    chunk_rows = max(WIDENED_ELEMENTS // weight.shape[1], 1)
    outputs = []
    for start in range(0, len(weight), chunk_rows):
        rows = slice(start, start + chunk_rows)
        outputs.append(_compute_blas_linear(x, weight[rows].float(), None if bias is None else bias[rows]))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


@cache
def _has_native_arithmetic(dtype: torch.dtype) -> bool:
    features = ("avx512bf16", "bf16") if dtype is torch.bfloat16 else ("avx512fp16",)
    return any(get_host_target().has_feature(feature) for feature in features)
