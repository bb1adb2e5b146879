"""Matrix multiplication with a `zoo.Packed` weight on a GPU. The codes are dequantized in registers."""

# mypy: disable-error-code="no-untyped-def, import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels import quantized_gemm
from zoo.kernels.cuda_target import register_operator

PANEL_SIZE = tl.constexpr(quantized_gemm.PANEL_SIZE)
GROUP_SIZE = tl.constexpr(quantized_gemm.GROUP_SIZE)
TARGET_PROGRAM_COUNT = 1024
MIN_GROUPS_PER_SPLIT = 4


def compute_cuda_quantized_gemm(
    x: Tensor, words: Tensor, bias: Tensor, out_features: int, bits: int, symmetric: bool
) -> Tensor:
    """Return `x @ weight.T + bias` in the dtype of `x`. Neither `x` nor `bias` needs padding."""
    rows = x.reshape(-1, x.shape[-1])
    return _multiply(rows, words, bias, out_features, bits, symmetric).view(*x.shape[:-1], out_features)


def _launch_gemm(x: Tensor, words: Tensor, bias: Tensor, out_features: int, bits: int, symmetric: bool) -> Tensor:
    row_count, in_features = x.shape
    panel_count, group_count = words.shape[:2]
    row_block = 16 if row_count <= 16 else 64
    row_block_count = triton.cdiv(row_count, row_block)
    # A narrow layer has too few panels to fill the GPU, so its inputs are split among programs too.
    max_split_count = max(group_count // MIN_GROUPS_PER_SPLIT, 1)
    split_count = max(min(TARGET_PROGRAM_COUNT // (panel_count * row_block_count), max_split_count), 1)
    output = x.new_empty((split_count, row_count, out_features), dtype=x.dtype if split_count == 1 else torch.float32)
    _gemm_kernel[panel_count, row_block_count, split_count](
        x.contiguous(),
        words.contiguous(),
        bias.contiguous(),
        output,
        row_count,
        in_features,
        out_features,
        group_count,
        bits,
        symmetric,
        row_block,
    )
    return output[0] if split_count == 1 else output.sum(0).to(x.dtype)


def _infer_output(x: Tensor, words: Tensor, bias: Tensor, out_features: int, bits: int, symmetric: bool) -> Tensor:
    return x.new_empty((x.shape[0], out_features))


_multiply = register_operator("quantized_gemm", _launch_gemm, _infer_output)


@triton.jit(do_not_specialize=["row_count"])
def _gemm_kernel(
    x,
    words,
    bias,
    output,
    row_count,
    in_features,
    out_features,
    group_count,
    bits: tl.constexpr,
    symmetric: tl.constexpr,
    row_block: tl.constexpr,
):
    """Compute one panel of outputs for one block of rows, over one split of the groups."""
    panel = tl.program_id(0)
    split = tl.program_id(2)
    rows = tl.program_id(1).to(tl.int64) * row_block + tl.arange(0, row_block)[:, None]
    columns = tl.arange(0, PANEL_SIZE)[None, :]
    inputs = tl.arange(0, GROUP_SIZE)
    word_indices = (inputs // (32 // bits))[:, None]
    shifts = (inputs % 2 * 16 + inputs % (32 // bits) // 2 * bits)[:, None]  # Odd inputs are in the high half.

    accumulator = tl.zeros((row_block, PANEL_SIZE), tl.float32)
    groups_per_split = tl.cdiv(group_count, tl.num_programs(2))
    for group in range(split * groups_per_split, tl.minimum((split + 1) * groups_per_split, group_count)):
        group_words = words + (panel * group_count + group).to(tl.int64) * ((2 * bits + 1) * PANEL_SIZE) + columns
        codes = ((tl.load(group_words + word_indices * PANEL_SIZE) >> shifts) & (2**bits - 1)).to(tl.float32)
        parameters = tl.load(group_words + 2 * bits * PANEL_SIZE)
        if symmetric:
            halves = tl.where((inputs < GROUP_SIZE // 2)[:, None], parameters, parameters >> 16)
            weights = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (codes - 2 ** (bits - 1))
        else:
            minimum = (parameters << 16).to(tl.float32, bitcast=True)
            weights = minimum + (parameters >> 16 << 16).to(tl.float32, bitcast=True) * codes
        channels = group * GROUP_SIZE + inputs[None, :]
        block = tl.load(
            x + rows * in_features + channels, mask=(rows < row_count) & (channels < in_features), other=0.0
        )
        accumulator += tl.dot(block, weights.to(block.dtype), input_precision="ieee")

    outputs = panel * PANEL_SIZE + columns
    accumulator += tl.load(bias + outputs, mask=outputs < tl.where(split == 0, out_features, 0), other=0.0)
    is_output = (rows < row_count) & (outputs < out_features)
    tl.store(output + (split * row_count + rows) * out_features + outputs, accumulator, mask=is_output)
