"""The inner loop of a large float32 matrix multiplication, which keeps a tile of the result in registers.

One operand is first copied into a panel: `[depth, panel width]`, contiguous. The other is read in place, one
number at a time, so it may have any layout.
"""

from zoo.kernels.builder import Operand, Pointer, Value, Variable
from zoo.kernels.target import Target

VECTORS_PER_PANEL_ROW = 2
UNROLL_COUNT = 4


def get_panel_width(target: Target) -> int:
    """Return the number of columns of a panel."""
    return VECTORS_PER_PANEL_ROW * target.lanes


def get_tile_height(target: Target) -> int:
    """Return how many rows of accumulators leave enough registers for the operands."""
    return target.register_count * 3 // (4 * VECTORS_PER_PANEL_ROW)


def accumulate_outer_products(
    initial_rows: list[Value], factors: list[Pointer], factor_stride: int, panel: Pointer, depth: Operand
) -> list[Value]:
    """Return `initial_rows[i] + Σ factors[i][d × factor_stride] × panel[d]` for each i, summed over `d < depth`."""
    builder = panel.builder
    width = get_panel_width(builder.target)
    totals = [Variable(row) for row in initial_rows]

    def accumulate_one(index: Value, offset: int) -> None:
        panel_row = (panel + index * width).load_vector(offset * width, width)
        for total, factor in zip(totals, factors, strict=True):
            total.value += panel_row * factor[(index + offset) * factor_stride]

    unrolled_depth = builder.create_constant(0).coerce_operand(depth) & -UNROLL_COUNT
    for index in builder.serial_range(0, unrolled_depth, UNROLL_COUNT):
        for offset in range(UNROLL_COUNT):
            accumulate_one(index, offset)
    for index in builder.serial_range(unrolled_depth, depth):
        accumulate_one(index, 0)
    return [total.value for total in totals]
