"""`F.linear` for many rows on AMD CPUs, where torch's default BLAS reaches neither AVX-512 nor the peak of AVX2."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.kernels.blocked_gemm import compute_blocked_gemm, supports_blocked_gemm
from zoo.kernels.target import get_host_target
from zoo.kernels.transpose import make_contiguous

MAX_TRANSPOSED_OUTPUTS = 16384  # For a wider layer, such as a head, transposing its gradient costs more than it saves.


def prefers_blocked_gemm(row_count: int, out_features: int, in_features: int) -> bool:
    """Return whether `compute_blocked_gemm` takes these sizes, and is faster on this CPU than torch's libraries."""
    target = get_host_target()
    return target.is_amd and target.lanes == 8 and supports_blocked_gemm(row_count, out_features, in_features)


class LargeLinear(torch.autograd.Function):
    """`F.linear` and its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply_matrices(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient_rows = output_gradient.reshape(-1, len(weight))
        input_rows = x.reshape(-1, x.shape[-1])
        # Gradients are enabled here only for a second derivative, which only torch's own operator supports.
        apply_linear = F.linear if torch.is_grad_enabled() else _multiply_matrices

        x_gradient = weight_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = apply_linear(gradient_rows, weight.t()).view_as(x)
        if ctx.needs_input_grad[1] and len(weight) > MAX_TRANSPOSED_OUTPUTS:
            weight_gradient = gradient_rows.t() @ input_rows
        elif ctx.needs_input_grad[1]:
            weight_gradient = apply_linear(gradient_rows.t(), input_rows.t())
        if ctx.needs_input_grad[2]:
            bias_gradient = gradient_rows.sum(0)
        return x_gradient, weight_gradient, bias_gradient


def _multiply_matrices(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if prefers_blocked_gemm(x.numel() // x.shape[-1], *weight.shape):
        return compute_blocked_gemm(make_contiguous(x), make_contiguous(weight), bias)
    # oneDNN's operator is private, and may be removed.
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if has_onednn and get_host_target().lanes == 16:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
