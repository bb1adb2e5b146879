"""Matrix multiplication of many float32 rows with a floating-point weight, where arithmetic is the limit.

Each panel of the weight is widened and transposed once, and then meets every row.
"""

import torch
from torch import Tensor

from zoo.kernels.builder import F32, KernelBuilder, Pointer, Value
from zoo.kernels.compiler import compile_kernel, launch_kernel
from zoo.kernels.outer_products import accumulate_outer_products, get_panel_width, get_tile_height
from zoo.kernels.target import get_host_target
from zoo.kernels.transpose import transpose_tile
from zoo.kernels.vector_math import STORAGE_TYPES

CACHED_INPUT_ELEMENTS = 2**21  # Elements of x that stay in the last cache level while the weight streams through it.
MAX_IN_FEATURES = 2**14  # A longer panel would not stay in a core's cache.


def supports_blocked_gemm(row_count: int, out_features: int, in_features: int) -> bool:
    """Return whether the matrices fill one tile of the kernel, and its vectors divide `in_features`."""
    target = get_host_target()
    fills_tile = row_count >= get_tile_height(target) and out_features >= get_panel_width(target)
    return fills_tile and in_features % target.lanes == 0 and in_features <= MAX_IN_FEATURES


def compute_blocked_gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` in float32. `x` and `bias` are contiguous float32 tensors."""
    out_features, in_features = weight.shape
    output = x.new_empty((*x.shape[:-1], out_features))
    kernel = compile_kernel(emit_blocked_gemm, 7, weight_dtype=weight.dtype)
    row_count = x.numel() // in_features
    launch_kernel(kernel, x, weight, 0 if bias is None else bias, output, row_count, in_features, out_features)
    return output


def emit_blocked_gemm(
    builder: KernelBuilder,
    x_address: Value,
    weight_address: Value,
    bias_address: Value,
    output_address: Value,
    row_count: Value,
    in_features: Value,
    out_features: Value,
    *,
    weight_dtype: torch.dtype,
) -> None:
    """Emit the kernel. A tile at an edge overlaps its neighbor, so that all tiles have the same size."""
    width = get_panel_width(builder.target)
    height = get_tile_height(builder.target)
    weight = Pointer(weight_address, STORAGE_TYPES[weight_dtype])
    panel = builder.allocate_scratch(in_features * width, F32)
    block_rows = builder.create_constant(CACHED_INPUT_ELEMENTS) // in_features // height * height

    for block_start in builder.serial_range(0, row_count, block_rows):
        block_end = (block_start + block_rows).clamp_max(row_count)
        for panel_index in builder.parallel_range((out_features + (width - 1)) // width):
            first_output = (panel_index * width).clamp_max(out_features - width)
            _fill_panel(panel, weight + first_output * in_features, in_features)
            bias = builder.create_accumulator(width)
            with builder.if_positive(bias_address):
                bias.value = Pointer(bias_address, F32).load_vector(first_output, width)

            for tile_start in builder.serial_range(block_start, block_end, height):
                rows = [tile_start.clamp_max(row_count - height) + index for index in range(height)]
                inputs = [Pointer(x_address, F32) + row * in_features for row in rows]
                totals = accumulate_outer_products([bias.value] * height, inputs, 1, panel, in_features)
                for row, total in zip(rows, totals, strict=True):
                    Pointer(output_address, F32)[row * out_features + first_output] = total


def _fill_panel(panel: Pointer, weight: Pointer, in_features: Value) -> None:
    """Copy the transpose of the first rows of `weight`."""
    builder = panel.builder
    lanes = builder.target.lanes
    width = get_panel_width(builder.target)
    for first_row in builder.serial_range(0, width, lanes):
        for column in builder.serial_range(0, in_features, lanes):
            source = weight + (first_row * in_features + column)
            transpose_tile(source, in_features, panel + (column * width + first_row), width)
