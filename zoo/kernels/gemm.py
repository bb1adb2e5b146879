"""Matrix multiplication of a few float32 rows with a floating-point weight, which is read in place.

With few rows, the time goes into reading the weight, so the kernel streams through it once. Each output is summed
in the same order at any row count, so a row's result does not depend on the other rows.
"""

import math
from functools import cache

import torch
from torch import Tensor

from zoo.kernels.builder import CACHE_LINE_BYTES, F32, KernelBuilder, Pointer, Value, Variable, sum_lanes_jointly
from zoo.kernels.compiler import CompiledKernel, compile_kernel, launch_kernel
from zoo.kernels.target import Target, get_host_target
from zoo.kernels.vector_math import STORAGE_TYPES, load_as_float32

TILE_OUTPUTS = 4  # Rows of the weight in one register tile.
INPUT_ALIGNMENT = 16  # `in_features` must be a multiple of the widest vector.
CACHED_INPUT_ELEMENTS = 2**17  # Elements of x that stay in a core's cache while the weight streams through it.


def supports_gemm(weight: Tensor) -> bool:
    """Return whether `compute_gemm` can read this contiguous CPU weight."""
    out_features, in_features = weight.shape
    return weight.dtype in STORAGE_TYPES and out_features >= TILE_OUTPUTS and in_features % INPUT_ALIGNMENT == 0


def compute_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, target: Target | None = None) -> Tensor:
    """Return `x @ weight.T + bias` in float32. `x` and `bias` are contiguous float32 tensors."""
    out_features, in_features = weight.shape
    row_count = x.numel() // in_features
    output = x.new_empty((*x.shape[:-1], out_features))
    kernel = _get_kernel(row_count, weight.dtype, target)
    launch_kernel(kernel, x, weight, 0 if bias is None else bias, output, row_count, in_features, out_features)
    return output


@cache
def _get_kernel(row_count: int, weight_dtype: torch.dtype, target: Target | None) -> CompiledKernel:
    # A tile row takes one accumulator for each output, and one register for its input.
    max_tile_rows = (target or get_host_target()).register_count // (TILE_OUTPUTS + 1)
    tile_count = math.ceil(row_count / max_tile_rows)
    if row_count > 8 and row_count % tile_count and row_count % (tile_count + 1) == 0:
        tile_count += 1  # One more tile divides the rows evenly, so none is computed twice.
    return compile_kernel(
        emit_gemm,
        7,
        target,
        tile_rows=math.ceil(row_count / tile_count),
        prefetch_vectors=math.ceil(TILE_OUTPUTS / tile_count),
        reuses_weights=tile_count > 2,
        weight_dtype=weight_dtype,
    )


def emit_gemm(
    builder: KernelBuilder,
    x_address: Value,
    weight_address: Value,
    bias_address: Value,
    output_address: Value,
    row_count: Value,
    in_features: Value,
    out_features: Value,
    *,
    tile_rows: int,
    prefetch_vectors: int,
    reuses_weights: bool,
    weight_dtype: torch.dtype,
) -> None:
    """Emit the kernel. A tile at an edge overlaps its neighbor, so that all tiles have the same size."""
    lanes = builder.target.lanes
    x = Pointer(x_address, F32)
    weight = Pointer(weight_address, STORAGE_TYPES[weight_dtype])
    output = Pointer(output_address, F32)
    prefetch_bytes = prefetch_vectors * lanes * weight_dtype.itemsize
    block_rows = (builder.create_constant(CACHED_INPUT_ELEMENTS) // in_features // tile_rows).clamp_min(4) * tile_rows

    for block_start in builder.serial_range(0, row_count, block_rows):
        block_end = (block_start + block_rows).clamp_max(row_count)
        for tile_index in builder.parallel_range((out_features + TILE_OUTPUTS - 1) // TILE_OUTPUTS):
            first_output = (tile_index * TILE_OUTPUTS).clamp_max(out_features - TILE_OUTPUTS)
            weight_rows = [weight + (first_output + index) * in_features for index in range(TILE_OUTPUTS)]
            bias = builder.create_accumulator(TILE_OUTPUTS)
            with builder.if_positive(bias_address):
                bias.value = Pointer(bias_address, F32).load_vector(first_output, TILE_OUTPUTS)

            # The next tile's weights are prefetched in address order, which memory serves fastest.
            prefetch_address = Variable((weight_rows[0] + in_features * TILE_OUTPUTS).address)
            prefetch_end = (weight_rows[0] + in_features * (2 * TILE_OUTPUTS)).address

            for tile_start in builder.serial_range(block_start, block_end, tile_rows):
                first_row = tile_start.clamp_max(row_count - tile_rows)
                input_rows = [x + (first_row + index) * in_features for index in range(tile_rows)]
                accumulators = [[builder.create_accumulator(lanes) for _ in weight_rows] for _ in input_rows]
                for column in builder.serial_range(0, in_features, lanes):
                    for byte_offset in range(0, prefetch_bytes, CACHE_LINE_BYTES):
                        Pointer(prefetch_address.value + byte_offset, F32).prefetch_line(0, is_reused=reuses_weights)
                    prefetch_address.value = (prefetch_address.value + prefetch_bytes).clamp_max(prefetch_end)
                    _accumulate_products(accumulators, input_rows, weight_rows, column, lanes)

                for index, row_accumulators in enumerate(accumulators):
                    totals = sum_lanes_jointly([accumulator.value for accumulator in row_accumulators])
                    output[(first_row + index) * out_features + first_output] = totals + bias.value


def _accumulate_products(
    accumulators: list[list[Variable]], input_rows: list[Pointer], weight_rows: list[Pointer], column: Value, lanes: int
) -> None:
    # With the inputs loaded first and one weight at a time, three rows take exactly AVX2's 16 registers.
    inputs = [row.load_vector(column, lanes) for row in input_rows]
    for output_index, weight_row in enumerate(weight_rows):
        weights = load_as_float32(weight_row, column, lanes)
        for row_accumulators, row_inputs in zip(accumulators, inputs, strict=True):
            row_accumulators[output_index].value += row_inputs * weights
