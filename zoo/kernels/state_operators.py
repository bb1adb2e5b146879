"""Kernels for a recurrent part's decode step: moving its state between slots, and multiplying vectors with it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.kernels.builder import F32, I64, KernelBuilder, Pointer, Value
from zoo.kernels.compiler import KernelCall, compile_kernel

MAX_LANES = 16
MAX_COLUMN_BLOCK = 64  # Output columns whose sums stay in registers.
MAX_VECTOR_COUNT = 16  # With more rows in the left operand, a BLAS library is faster.
COPY_BLOCK_SIZE = 1024


def lower_row_copy(table: Tensor, indices: Tensor, rows: Tensor, *, scatters: bool) -> list[KernelCall] | None:
    """Return the call for `rows = table[indices]`, or with `scatters` for `table[indices] = rows`, if there is one.

    The kernel does not check `indices`.
    """
    are_float32 = table.dtype is rows.dtype is torch.float32
    if not (are_float32 and table.is_contiguous() and rows.is_contiguous() and indices.dtype is torch.int64):
        return None
    if indices.ndim != 1 or not rows.numel():
        return None
    row_size = rows[0].numel()
    block_size = math.gcd(row_size, COPY_BLOCK_SIZE)
    kernel = compile_kernel(emit_row_copy, 6, block_size=block_size, scatters=scatters)
    return [KernelCall(kernel, (table, indices, indices.stride(0), rows, len(rows), row_size))]


def lower_batched_matmul(output: Tensor, left: Tensor, right: Tensor) -> list[KernelCall] | None:
    """Return the call for `output = torch.bmm(left, right)` if `left` has few rows and the layout suits, else None."""
    batch_size, row_count, depth = left.shape
    column_count = right.shape[2]
    if row_count > MAX_VECTOR_COUNT or not output.is_contiguous():
        return None
    if right.stride(2) == 1:
        kernel = compile_kernel(emit_scaled_row_sum, 13, lanes=math.gcd(column_count, MAX_COLUMN_BLOCK))
    elif right.stride(1) == left.stride(2) == 1:
        kernel = compile_kernel(emit_dot_products, 13, lanes=math.gcd(depth, MAX_LANES))
    else:
        return None
    sizes = (batch_size, row_count, depth, column_count)
    return [KernelCall(kernel, (output, left, right, *sizes, *left.stride(), *right.stride()))]


def emit_row_copy(builder: KernelBuilder, *arguments: Value, block_size: int, scatters: bool) -> None:
    table_address, indices_address, index_stride, rows_address, row_count, row_size = arguments
    lanes = math.gcd(block_size, MAX_LANES)
    for block in builder.parallel_range(row_count * row_size // block_size):
        row = block * block_size // row_size
        table_row = Pointer(indices_address, I64)[row * index_stride]
        in_table = Pointer(table_address, F32) + ((table_row - row) * row_size + block * block_size)
        in_rows = Pointer(rows_address, F32) + block * block_size
        source, destination = (in_rows, in_table) if scatters else (in_table, in_rows)
        for offset in builder.serial_range(0, block_size, lanes):
            destination[offset] = source.load_vector(offset, lanes)


def emit_scaled_row_sum(builder: KernelBuilder, *arguments: Value, lanes: int) -> None:
    """Emit a batched product for a right operand with contiguous rows."""
    *_, depth, column_count, _, _, left_depth_stride, _, right_depth_stride, _ = arguments
    for output, left, right in _iterate_output_rows(builder, arguments):
        for column in builder.serial_range(0, column_count, lanes):
            total = builder.create_accumulator(lanes)
            for index in builder.serial_range(0, depth):
                right_row = right.load_vector(index * right_depth_stride + column, lanes)
                total.value += right_row * left[index * left_depth_stride]
            output[column] = total.value


def emit_dot_products(builder: KernelBuilder, *arguments: Value, lanes: int) -> None:
    """Emit a batched product for a right operand with contiguous columns."""
    *_, depth, column_count, _, _, _, _, _, right_column_stride = arguments
    for output, left, right in _iterate_output_rows(builder, arguments):
        for column in builder.serial_range(0, column_count):
            total = builder.create_accumulator(lanes)
            for index in builder.serial_range(0, depth, lanes):
                right_column = right.load_vector(column * right_column_stride + index, lanes)
                total.value += right_column * left.load_vector(index, lanes)
            output[column] = total.value.sum_lanes()


def _iterate_output_rows(
    builder: KernelBuilder, arguments: tuple[Value, ...]
) -> Iterator[tuple[Pointer, Pointer, Pointer]]:
    """Emit a parallel loop, and yield pointers to an output row, its row of `left` and its matrix of `right`."""
    output_address, left_address, right_address, batch_size, row_count, _, column_count = arguments[:7]
    left_batch_stride, left_row_stride, _, right_batch_stride = arguments[7:11]
    for item in builder.parallel_range(batch_size * row_count):
        batch_index = item // row_count
        yield (
            Pointer(output_address, F32) + item * column_count,
            Pointer(left_address, F32) + (batch_index * left_batch_stride + item % row_count * left_row_stride),
            Pointer(right_address, F32) + batch_index * right_batch_stride,
        )
