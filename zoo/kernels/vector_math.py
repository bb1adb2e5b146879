"""Elementary functions on float32 vectors, and loads and stores that convert to and from float32."""

import math

import torch

from zoo.kernels.builder import F16, F32, I16, I32, Operand, Pointer, Value

STORAGE_TYPES = {torch.float32: F32, torch.float16: F16, torch.bfloat16: I16}
"""The element type of a `Pointer` to each dtype. A bfloat16 is the high half of a float32."""

EXP_LIMIT = 80.0
LN2_HIGH = 0.693359375  # Has few significant bits, so its product with a small integer is exact.


def load_as_float32(pointer: Pointer, index: Operand, lanes: int) -> Value:
    stored = pointer.load_vector(index, lanes)
    if pointer.element_type == I16:
        return (stored.convert_to(I32) << 16).bitcast_to(F32)
    return stored.convert_to(F32) if pointer.element_type == F16 else stored


def compute_exp(x: Value) -> Value:
    """Return eˣ as 2ⁿ times a Taylor series in the remainder. It is 0 below -80, and constant above 80."""
    clamped = x.coerce_operand(EXP_LIMIT).clamp_max(x)  # In this order, NaN stays NaN.
    exponent = (clamped * math.log2(math.e)).round_to_integer()
    remainder = clamped - exponent * LN2_HIGH - exponent * (math.log(2) - LN2_HIGH)
    series = evaluate_polynomial(remainder, [1 / math.factorial(power) for power in range(8)])
    power_of_two = ((exponent.convert_to(I32) + 127) << 23).bitcast_to(F32)
    return x.select_less_than(-EXP_LIMIT, x.coerce_operand(0.0), series * power_of_two)


def compute_reciprocal(x: Value) -> Value:
    return x.coerce_operand(1.0) / x


def compute_sigmoid(x: Value) -> Value:
    return compute_reciprocal(compute_exp(x * -1.0) + 1.0)


def compute_tanh(x: Value) -> Value:
    # Near zero, the subtraction in the sigmoid form would cancel most digits.
    taylor_series = x * evaluate_polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return compute_abs(x).select_less_than(0.25, taylor_series, compute_sigmoid(x * 2.0) * 2.0 - 1.0)


def compute_normal_cdf(x: Value) -> Value:
    """Return Φ(x) by formula 7.1.26 of Abramowitz and Stegun."""
    t = compute_reciprocal(compute_abs(x) * (0.3275911 / math.sqrt(2)) + 1.0)
    series = evaluate_polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * compute_exp(x * x * -0.5) * 0.5
    return x.select_less_than(0.0, tail, x.coerce_operand(1.0) - tail)


def compute_abs(x: Value) -> Value:
    return (x.bitcast_to(I32) & 0x7FFFFFFF).bitcast_to(F32)


def compute_sqrt(x: Value) -> Value:
    return x.builder.call_function(f"llvm.sqrt.v{x.lanes}f32", x.llvm_value.type, x)


def compute_rsqrt(x: Value) -> Value:
    return compute_reciprocal(compute_sqrt(x))


def evaluate_polynomial(x: Value, coefficients: list[float]) -> Value:
    """Apply Horner's rule. `coefficients` starts with the constant term."""
    total = x.coerce_operand(float(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total
