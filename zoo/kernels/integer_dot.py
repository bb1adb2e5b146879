"""The instructions that multiply small integers and sum neighboring products into 32-bit lanes, for each CPU."""

from collections.abc import Callable
from dataclasses import dataclass

from zoo.kernels.builder import I8, I16, I32, ElementType, Value
from zoo.kernels.target import Target

MAX_NARROW_CODE_BITS = 4  # With wider codes, AVX2's sums of byte products saturate.


@dataclass(frozen=True)
class DotInstruction:
    """One way to compute dot products of unsigned codes and signed inputs. All ways give the same integers.

    Attributes:
        operand_type: The type of the codes and the inputs, I8 or I16.
        operand_bits: Its width.
        add_register_products: Adds the products in one register of codes and inputs to the totals.
        has_narrow_totals: Whether each lane holds two 16-bit totals, which must be widened after 32 inputs.
        code_offset: The instruction takes signed codes, and this much is subtracted from each.
    """

    operand_type: ElementType
    operand_bits: int
    add_register_products: Callable[[Value, Value, Value], Value]
    has_narrow_totals: bool = False
    code_offset: int = 0

    def add_products(self, totals: Value, codes: Value, inputs: Value) -> Value:
        """Return `totals` plus the products within each 32-bit lane. All three are int32 vectors of any length."""
        if self.code_offset:
            codes = (codes.bitcast_to(I8) - self.code_offset).bitcast_to(I32)
        return _apply_by_register(self.add_register_products, totals, codes, inputs)

    def widen_totals(self, totals: Value) -> Value:
        """Return the result of `add_products` as one int32 for each lane."""
        if not self.has_narrow_totals:
            return totals
        pairs_of_ones = totals.coerce_operand(0x10001)
        return _apply_by_register(_add_int16_products, totals.coerce_operand(0), totals, pairs_of_ones)


def select_dot_instruction(target: Target, code_bits: int, input_bits: int) -> DotInstruction:
    """Return the fastest instruction on `target`. Without one for bytes, 8-bit inputs are held in 16 bits."""
    if input_bits == 8 and target.has_feature("avx512vnni" if target.lanes == 16 else "avxvnni"):
        return DotInstruction(I8, 8, _add_vnni_products)
    if input_bits == 8 and target.has_feature("dotprod"):
        return DotInstruction(I8, 8, _add_arm_products, code_offset=128 if code_bits == 8 else 0)
    if input_bits == 8 and target.has_feature("avx2") and code_bits <= MAX_NARROW_CODE_BITS:
        return DotInstruction(I8, 8, _add_narrow_products, has_narrow_totals=True)
    return DotInstruction(I16, 16, _add_int16_products)


def _apply_by_register(add_products: Callable[[Value, Value, Value], Value], *operands: Value) -> Value:
    lanes = operands[0].lanes
    if lanes <= operands[0].builder.target.lanes:
        return add_products(*operands)
    low_half, high_half = (
        _apply_by_register(add_products, *(operand.shuffle_lanes(half) for operand in operands))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return low_half.shuffle_lanes(range(lanes), high_half)


def _add_int16_products(totals: Value, codes: Value, inputs: Value) -> Value:
    builder = totals.builder
    codes, inputs = codes.bitcast_to(I16), inputs.bitcast_to(I16)
    if totals.lanes == 16:  # LLVM fuses the addition into VNNI's instruction where the CPU has it.
        return totals + builder.call_function("llvm.x86.avx512.pmaddw.d.512", totals.llvm_value.type, codes, inputs)
    if builder.target.has_feature("avx2"):
        products = builder.call_function("llvm.x86.avx2.pmadd.wd", totals.llvm_value.type, codes, inputs)
        return builder.pin_to_register(totals + products)
    products = codes.convert_to(I32) * inputs.convert_to(I32)
    even_lanes, odd_lanes = range(0, products.lanes, 2), range(1, products.lanes, 2)
    return totals + products.shuffle_lanes(even_lanes) + products.shuffle_lanes(odd_lanes)


def _add_vnni_products(totals: Value, codes: Value, inputs: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * totals.lanes}"
    return totals.builder.call_function(name, totals.llvm_value.type, totals, codes, inputs)


def _add_arm_products(totals: Value, codes: Value, inputs: Value) -> Value:
    operands = totals, codes.bitcast_to(I8), inputs.bitcast_to(I8)
    return totals.builder.call_function("llvm.aarch64.neon.sdot.v4i32.v16i8", totals.llvm_value.type, *operands)


def _add_narrow_products(totals: Value, codes: Value, inputs: Value) -> Value:
    builder = totals.builder
    name = "llvm.x86.avx512.pmaddubs.w.512" if totals.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    narrow_totals = totals.bitcast_to(I16)
    products = builder.call_function(name, narrow_totals.llvm_value.type, codes.bitcast_to(I8), inputs.bitcast_to(I8))
    totals = (narrow_totals + products).bitcast_to(I32)
    return totals if totals.lanes == 16 else builder.pin_to_register(totals)
