"""Transposes matrices in registers. torch's own transposing copy takes several times as long."""

import torch
from torch import Tensor

from zoo.kernels.builder import F32, KernelBuilder, Operand, Pointer, Value
from zoo.kernels.compiler import can_use_cpu_kernel, compile_kernel, launch_kernel
from zoo.kernels.vector_math import load_as_float32

TILE_SIZE = 16  # One cache line of float32, and a multiple of every vector's lanes.
BLOCK_COLUMNS = 64  # Of the source: the rows of the target that a thread fills at a time.


def copy_tensor(target: Tensor, source: Tensor) -> Tensor:
    """Return `target.copy_(source)`. A float32 matrix whose columns are contiguous goes through a kernel."""
    is_transposed = source.ndim == 2 and source.stride(0) == 1 and min(source.shape) >= TILE_SIZE
    is_supported = source.shape == target.shape and source.dtype is target.dtype is torch.float32
    if not (is_transposed and is_supported and target.is_cpu and target.is_contiguous() and can_use_cpu_kernel(source)):
        return target.copy_(source)
    launch_kernel(compile_kernel(emit_transpose, 5), source, target, *source.shape[::-1], source.stride(1))
    return target


def make_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor.contiguous()`, without gradients."""
    return tensor if tensor.is_contiguous() else copy_tensor(tensor.new_empty(tensor.shape), tensor.detach())


def emit_transpose(builder: KernelBuilder, *arguments: Value) -> None:
    """Emit the kernel. A tile at an edge overlaps its neighbor, so that all tiles have the same size."""
    source_address, target_address, row_count, column_count, source_stride = arguments
    lanes = builder.target.lanes
    for block in builder.parallel_range((column_count + (BLOCK_COLUMNS - 1)) // BLOCK_COLUMNS):
        block_end = ((block + 1) * BLOCK_COLUMNS).clamp_max(column_count)
        for tile_start in builder.serial_range(0, row_count, TILE_SIZE):
            for first_column in builder.serial_range(block * BLOCK_COLUMNS, block_end, lanes):
                for offset in builder.serial_range(0, TILE_SIZE, lanes):
                    row = tile_start.clamp_max(row_count - TILE_SIZE) + offset
                    column = first_column.clamp_max(column_count - lanes)
                    source = Pointer(source_address, F32) + (row * source_stride + column)
                    target = Pointer(target_address, F32) + (column * row_count + row)
                    transpose_tile(source, source_stride, target, row_count)


def transpose_tile(source: Pointer, source_stride: Value, target: Pointer, target_stride: Operand) -> None:
    """Store the transpose of a square of one vector's lanes as float32. The strides are between rows, in elements."""
    lanes = source.builder.target.lanes
    rows = [load_as_float32(source, source_stride * index, lanes) for index in range(lanes)]
    for index, vector in enumerate(_transpose_vectors(rows)):
        target[target_stride * index] = vector


def _transpose_vectors(vectors: list[Value]) -> list[Value]:
    """Return the columns of the square matrix whose rows are `vectors`. Their number must be a power of two."""
    size = len(vectors)
    distance = size // 2
    while distance:  # Each round exchanges the off-diagonal blocks of side `distance`.
        low_lanes = [lane + size - distance if lane & distance else lane for lane in range(size)]
        high_lanes = [lane + distance for lane in low_lanes]
        vectors = [
            vectors[row & ~distance].shuffle_lanes(high_lanes if row & distance else low_lanes, vectors[row | distance])
            for row in range(size)
        ]
        distance //= 2
    return vectors
