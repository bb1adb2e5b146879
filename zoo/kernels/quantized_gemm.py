"""Matrix multiplication with a quantized weight, in the layout that `zoo.Packed` describes.

The input is rounded to 16-bit or 8-bit integers, with a scale for each run of inputs that share a weight scale. One
instruction then multiplies two or four times as many numbers as with float32.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import batched
from typing import NamedTuple

from torch import Tensor

from zoo.kernels.builder import F16, F32, I32, KernelBuilder, Pointer, Value, Variable
from zoo.kernels.compiler import CompiledKernel, compile_kernel, launch_kernel
from zoo.kernels.integer_dot import DotInstruction, select_dot_instruction
from zoo.kernels.target import Target, get_host_target
from zoo.kernels.vector_math import compute_abs

PANEL_SIZE = 32  # Outputs that are stored side by side.
GROUP_SIZE = 64  # Inputs that share one word of quantization parameters.
BLOCK_SIZE = 32  # Inputs that share a scale in the symmetric scheme. A group has two blocks.
PREFETCH_DISTANCE = 1024  # In words.
CACHED_INPUT_ELEMENTS = 2**17  # Elements of x that stay in a core's cache while the weight streams through it.
MAX_SPECIALIZED_ROWS = 64


class QuantizationScheme(NamedTuple):
    """The number formats of one multiplication."""

    bits: int
    symmetric: bool = False
    input_bits: int = 16

    @property
    def inputs_per_scale(self) -> int:
        return BLOCK_SIZE if self.symmetric else GROUP_SIZE


def compute_quantized_gemm(
    x: Tensor, words: Tensor, bias: Tensor, scheme: QuantizationScheme, target: Target | None = None
) -> Tensor:
    """Return `x @ weight.T + bias` in float32. `x` is padded to whole groups, and `bias` to whole panels."""
    in_features = x.shape[-1]
    out_features = len(words) * PANEL_SIZE
    row_count = x.numel() // in_features
    output = x.new_empty((*x.shape[:-1], out_features))
    kernel = _get_kernel(min(row_count, MAX_SPECIALIZED_ROWS), scheme, target)
    launch_kernel(kernel, x, words, bias, output, row_count, in_features, out_features)
    return output


@cache
def _get_kernel(row_count: int, scheme: QuantizationScheme, target: Target | None) -> CompiledKernel:
    max_tile_rows = (target or get_host_target()).register_count // 4
    tile_count = math.ceil(row_count / max_tile_rows)
    tile_rows = math.ceil(row_count / tile_count)
    return compile_kernel(
        emit_quantized_gemm, 7, target, tile_rows=tile_rows, scheme=scheme, reuses_weights=tile_count > 3
    )


@dataclass(frozen=True)
class RoundedInputs:
    """The inputs of one row that share a scale, after rounding."""

    values: Pointer  # In the order in which the instruction meets their codes.
    statistics: Pointer  # float32: the scale that converts the values back, then their sum.

    @property
    def scale(self) -> Value:
        return self.statistics[0]

    @property
    def sum(self) -> Value:
        return self.statistics[1]


def emit_quantized_gemm(
    builder: KernelBuilder,
    x_address: Value,
    words_address: Value,
    bias_address: Value,
    output_address: Value,
    row_count: Value,
    in_features: Value,
    out_features: Value,
    *,
    tile_rows: int,
    scheme: QuantizationScheme,
    reuses_weights: bool = False,
) -> None:
    """Emit the kernel. A tile at an edge overlaps its neighbor, so that all tiles have the same size."""
    x = Pointer(x_address, F32)
    output = Pointer(output_address, F32)
    instruction = select_dot_instruction(builder.target, scheme.bits, scheme.input_bits)
    group_count = in_features // GROUP_SIZE
    scales_per_group = GROUP_SIZE // scheme.inputs_per_scale
    words_per_group = (GROUP_SIZE * scheme.bits // 32 + 1) * PANEL_SIZE
    # A panel is processed in strips that are narrow enough for the accumulators to stay in registers.
    strip_size = PANEL_SIZE if tile_rows == 1 else min(PANEL_SIZE, 2 * builder.target.lanes)
    strip_starts = range(0, PANEL_SIZE, strip_size)

    tile_count = (row_count + (tile_rows - 1)) // tile_rows
    tiles_per_block = (builder.create_constant(CACHED_INPUT_ELEMENTS) // in_features // tile_rows).clamp_min(4)
    scratch_count = tiles_per_block.clamp_max(tile_count) * tile_rows * in_features
    rounded_values = builder.allocate_scratch(scratch_count, instruction.operand_type)
    statistics = builder.allocate_scratch(scratch_count * 2 // scheme.inputs_per_scale, F32)

    def get_rounded_inputs(tile_in_block: Value, group: Value) -> list[list[RoundedInputs]]:
        """Index the result by scale and by row. They are adjacent in memory, so one register addresses all."""
        first_index = (tile_in_block * group_count + group) * (scales_per_group * tile_rows)
        first = RoundedInputs(rounded_values + first_index * scheme.inputs_per_scale, statistics + first_index * 2)
        return [
            [
                RoundedInputs(first.values + index * scheme.inputs_per_scale, first.statistics + 2 * index)
                for index in row
            ]
            for row in batched(range(scales_per_group * tile_rows), tile_rows, strict=True)
        ]

    for first_tile in builder.serial_range(0, tile_count, tiles_per_block):
        tiles_in_block = (tile_count - first_tile).clamp_max(tiles_per_block)
        for tile in builder.serial_range(0, tiles_in_block):
            first_row = ((first_tile + tile) * tile_rows).clamp_max(row_count - tile_rows)
            for group in builder.serial_range(0, group_count):
                first = get_rounded_inputs(tile, group)[0][0]
                for index in builder.serial_range(0, scales_per_group * tile_rows):
                    column = group * GROUP_SIZE + index // tile_rows * scheme.inputs_per_scale
                    source = x + (first_row + index % tile_rows) * in_features + column
                    values = first.values + index * scheme.inputs_per_scale
                    _round_inputs(source, RoundedInputs(values, first.statistics + index * 2), scheme, instruction)

        for panel in builder.parallel_range(out_features // PANEL_SIZE):
            for tile in builder.serial_range(0, tiles_in_block):
                totals = {
                    start: [builder.create_accumulator(strip_size) for _ in range(tile_rows)] for start in strip_starts
                }
                for group in builder.serial_range(0, group_count):
                    words = Pointer(words_address, I32) + (panel * group_count + group) * words_per_group
                    for start in strip_starts:
                        strip = Strip(words + start, strip_size, scheme, instruction, reuses_weights)
                        strip.accumulate_group(totals[start], get_rounded_inputs(tile, group))

                first_row = ((first_tile + tile) * tile_rows).clamp_max(row_count - tile_rows)
                for start in strip_starts:
                    first_output = panel * PANEL_SIZE + start
                    bias = Pointer(bias_address, F32).load_vector(first_output, strip_size)
                    for row, total in enumerate(totals[start]):
                        output[(first_row + row) * out_features + first_output] = total.value + bias


@dataclass(frozen=True)
class Strip:
    """The words of one group, for `size` adjacent outputs."""

    words: Pointer
    size: int
    scheme: QuantizationScheme
    instruction: DotInstruction
    is_reused: bool

    def accumulate_group(self, totals: list[Variable], inputs_by_scale: list[list[RoundedInputs]]) -> None:
        """Add Σ x·(minimum + scale·code) to each row's total."""
        words_per_scale = self.scheme.inputs_per_scale * self.scheme.bits // 32
        for index, inputs in enumerate(inputs_by_scale):
            dot_products = self._compute_dot_products(index * words_per_scale, inputs)
            parameters = self._load_words(GROUP_SIZE * self.scheme.bits // 32)
            scale, minimum = decode_parameters(parameters, self.scheme, index)
            if self.instruction.code_offset:
                minimum += scale * float(self.instruction.code_offset)
            for total, dot_product, row in zip(totals, dot_products, inputs, strict=True):
                total.value += (scale * dot_product.convert_to(F32) + minimum * row.sum) * row.scale

    def _compute_dot_products(self, first_word: int, inputs: list[RoundedInputs]) -> list[Value]:
        """Return each row's int32 dot products with the codes that start at `first_word`."""
        inputs_per_word = 32 // self.scheme.bits
        word_count = self.scheme.inputs_per_scale // inputs_per_word
        run_length = BLOCK_SIZE // inputs_per_word if self.instruction.has_narrow_totals else word_count
        runs = [
            self._sum_products(first_word, range(start, start + run_length), inputs)
            for start in range(0, word_count, run_length)
        ]
        return [sum(rest, first) for first, *rest in zip(*runs, strict=True)]

    def _sum_products(self, first_word: int, offsets: range, inputs: list[RoundedInputs]) -> list[Value]:
        builder = self.words.builder
        instruction = self.instruction
        bits = self.scheme.bits
        field_count = instruction.operand_bits // bits
        # With few rows on AVX-512, a single accumulator would make each fused multiply-add wait for the previous one.
        chain_count = field_count if len(inputs) <= 2 and builder.target.lanes == 16 else 1
        chains = [[builder.create_accumulator(self.size, 0, I32) for _ in range(chain_count)] for _ in inputs]

        for offset in builder.serial_range(offsets.start, offsets.stop):
            words = self._load_words(offset + first_word)
            for field in range(field_count):
                codes = _extract_field(words, field, bits, instruction)
                for row_chains, row in zip(chains, inputs, strict=True):
                    values = Pointer(row.values.address, I32)[offset * field_count + field].broadcast_to(self.size)
                    chain = row_chains[field % chain_count]
                    chain.value = instruction.add_products(chain.value, codes, values)
        totals = [[instruction.widen_totals(chain.value) for chain in row_chains] for row_chains in chains]
        return [sum(rest, first) for first, *rest in totals]

    def _load_words(self, word_index: Value | int) -> Value:
        for line_start in range(0, self.size, 16):
            self.words.prefetch_line(
                word_index * PANEL_SIZE + (PREFETCH_DISTANCE + line_start), is_reused=self.is_reused
            )
        return self.words.load_vector(word_index * PANEL_SIZE, self.size)


def decode_parameters(parameters: Value, scheme: QuantizationScheme, index: int) -> tuple[Value, Value]:
    """Return a scale and its minimum. A group's last word holds both as bfloat16, or two float16 symmetric scales."""
    if not scheme.symmetric:
        return (parameters & -65536).bitcast_to(F32), (parameters << 16).bitcast_to(F32)
    scale = parameters.bitcast_to(F16).shuffle_lanes(range(index, 2 * parameters.lanes, 2)).convert_to(F32)
    return scale, scale * -float(2 ** (scheme.bits - 1))


def _extract_field(words: Value, field: int, bits: int, instruction: DotInstruction) -> Value:
    """Return `words` with each operand of the instruction reduced to its code number `field`."""
    operands = words.bitcast_to(instruction.operand_type)
    return ((operands >> bits * field) & (2**bits - 1)).bitcast_to(I32)


def _round_inputs(x: Pointer, rounded: RoundedInputs, scheme: QuantizationScheme, instruction: DotInstruction) -> None:
    """Fill `rounded` from `x`."""
    values = x.load_vector(0, scheme.inputs_per_scale)
    scale = compute_abs(values).find_max_lane().clamp_min(1e-30) / float(2 ** (scheme.input_bits - 1) - 1)
    integers = (values * (scale.coerce_operand(1.0) / scale)).round_to_integer()
    operands = integers.convert_to(I32).convert_to(instruction.operand_type)
    rounded.values[0] = operands.shuffle_lanes(_list_input_order(scheme, instruction.operand_bits))
    rounded.statistics[0] = scale
    rounded.statistics[1] = integers.sum_lanes()  # It is NaN if an input is not finite, which integers would hide.


def _list_input_order(scheme: QuantizationScheme, operand_bits: int) -> list[int]:
    """Return the index of the input whose code is in each operand of each field of each word, in that order."""
    order = []
    for first_input in range(0, scheme.inputs_per_scale, 32 // scheme.bits):
        for field_offset in range(0, operand_bits, scheme.bits):
            for operand_offset in range(0, 32, operand_bits):
                half_word, bit_offset = divmod(operand_offset + field_offset, 16)
                order.append(first_input + 2 * (bit_offset // scheme.bits) + half_word)
    return order
