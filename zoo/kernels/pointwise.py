"""Kernels for torch's elementwise operators and normalizations, so that a captured graph need not call Python."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.kernels import vector_math
from zoo.kernels.builder import F32, KernelBuilder, Pointer, Value
from zoo.kernels.compiler import KernelCall, can_use_cpu_kernel, compile_kernel, launch_kernel
from zoo.kernels.state_operators import lower_batched_matmul

MAX_DIMENSIONS = 5
OUTER_DIMENSIONS = 3  # The axes that threads divide among themselves.
MAX_LANES = 16
MIN_PARALLEL_ELEMENTS = 2**14
MIN_EAGER_ELEMENTS = 2**18


def _compute_full_range_exp(x: Value) -> Value:
    root = vector_math.compute_exp(x * 0.5)  # Its square overflows and underflows where torch's result does.
    return root * root


def _compute_softplus(x: Value) -> Value:
    """Return max(x, 0) + log(1 + t) for t = exp(-|x|), with the logarithm as the series of 2·atanh(t / (2 + t))."""
    tail = vector_math.compute_exp(vector_math.compute_abs(x) * -1.0)
    ratio = tail / (tail + 2.0)
    series = vector_math.evaluate_polynomial(ratio * ratio, [2 / power for power in range(1, 16, 2)])
    return x.clamp_min(0.0) + ratio * series


POINTWISE_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "rsub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "addcmul": lambda x, y, z: x + y * z,
    "clamp": lambda x, low, high: high.clamp_max(x.clamp_min(low)),  # In this order, NaN stays NaN.
    "exp": _compute_full_range_exp,
    "softplus": _compute_softplus,
    "neg": lambda x: x * -1.0,
    "clone": lambda x: x,
    "abs": vector_math.compute_abs,
    "sqrt": vector_math.compute_sqrt,
    "rsqrt": vector_math.compute_rsqrt,
    "reciprocal": vector_math.compute_reciprocal,
    "sigmoid": vector_math.compute_sigmoid,
    "tanh": vector_math.compute_tanh,
    "relu": lambda x: x.clamp_min(0.0),
    "silu": lambda x: x * vector_math.compute_sigmoid(x),
    "gelu": lambda x: x * vector_math.compute_normal_cdf(x),
    "tanh_gelu": lambda x: x * vector_math.compute_sigmoid((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi)),
}


def supports_pointwise(x: Tensor) -> bool:
    """Return whether `compute_pointwise` can take `x`, and `x` is large enough to repay the launch."""
    if torch.is_grad_enabled() or not can_use_cpu_kernel(x):
        return False
    return x.numel() >= MIN_EAGER_ELEMENTS and _is_supported(x) and x.is_contiguous() and x.shape[-1] < x.numel()


def compute_pointwise(name: str, x: Tensor) -> Tensor:
    """Return `POINTWISE_OPERATORS[name]` of `x`, outside a graph."""
    output = torch.empty_like(x)
    rows_shape = (-1, 1, x.shape[-1])  # The rows are then on an axis that threads divide.
    call = _lower_pointwise(name, output.view(rows_shape), x.view(rows_shape))
    launch_kernel(call.kernel, *call.arguments)
    return output


def lower_operator(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Any] | None:
    """Return kernel calls that recompute `result` in place, or None if the ATen operator `name` has no kernel."""
    output = result[0] if isinstance(result, tuple) else result
    operands = args[0] if name in ("cat", "stack") else args
    if not all(_is_supported(tensor) for tensor in (output, *operands) if isinstance(tensor, Tensor)):
        return None

    if name == "gelu" and kwargs == {"approximate": "tanh"}:
        return [_lower_pointwise("tanh_gelu", output, *args)]
    if name == "clone" or (name == "_to_copy" and kwargs.keys() <= {"dtype"}):
        return [_lower_pointwise("clone", output, args[0])]
    if kwargs:
        return None
    if name == "pow" and isinstance(args[1], int | float) and args[1] == 2:
        return [_lower_pointwise("mul", output, args[0], args[0])]
    if name == "clamp":
        x, low, high = (*args, None, None)[:3]
        args = (x, -math.inf if low is None else low, math.inf if high is None else high)
    if name == "bmm":
        return lower_batched_matmul(output, *args)
    if name in POINTWISE_OPERATORS and len(args) == POINTWISE_OPERATORS[name].__code__.co_argcount:
        return [_lower_pointwise(name, output, *(torch.as_tensor(arg, dtype=torch.float32) for arg in args))]
    if name in ("cat", "stack"):
        return _lower_concatenation(name, output, *args)
    if name not in ("mean", "sum", "native_layer_norm") or len(args) == 1:
        return None
    if not (args[0].is_contiguous() and output.is_contiguous()):
        return None
    return _lower_layer_norm(output, *args) if name == "native_layer_norm" else _lower_reduction(name, output, *args)


def _is_supported(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.ndim <= MAX_DIMENSIONS and tensor.numel() > 0


def _lower_concatenation(name: str, output: Tensor, inputs: list[Tensor], dim: int = 0) -> list[KernelCall]:
    if name == "stack":
        destinations = output.unbind(dim)
    else:
        destinations = output.split([tensor.shape[dim] for tensor in inputs], dim)
    return [_lower_pointwise("clone", *pair) for pair in zip(destinations, inputs, strict=True)]


def _lower_reduction(
    name: str, output: Tensor, x: Tensor, dims: list[int], _keepdim: bool = False
) -> list[KernelCall] | None:
    if dims not in ([-1], [x.ndim - 1]):
        return None
    width = x.shape[-1]
    kernel = compile_kernel(emit_reduction, 4, lanes=math.gcd(width, MAX_LANES), averages=name == "mean")
    return [KernelCall(kernel, (x, output, x.numel() // width, width), parallel=False)]


def _lower_layer_norm(
    output: Tensor, x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[KernelCall] | None:
    width = x.shape[-1]
    weight = torch.ones(width) if weight is None else weight
    bias = torch.zeros(width) if bias is None else bias
    if len(normalized_shape) != 1 or not weight.is_contiguous() or not bias.is_contiguous():
        return None
    kernel = compile_kernel(emit_layer_norm, 6, lanes=math.gcd(width, MAX_LANES), eps=eps)
    return [KernelCall(kernel, (x, weight, bias, output, x.numel() // width, width), parallel=False)]


def _lower_pointwise(name: str, output: Tensor, *inputs: Tensor) -> KernelCall:
    leading_axes = (None,) * (MAX_DIMENSIONS - output.ndim)
    tensors = [tensor.expand(output.shape)[leading_axes] for tensor in (output, *inputs)]
    inner_strides = [tensor.stride(-1) for tensor in tensors]
    is_vectorizable = inner_strides[0] == 1 and max(inner_strides) == 1
    arguments: list[Tensor | int] = [*tensors[0].shape]
    for tensor in tensors:
        arguments += [tensor, *tensor.stride()]
    is_parallel = output.numel() >= MIN_PARALLEL_ELEMENTS and tensors[0].shape[:OUTER_DIMENSIONS].numel() > 1
    kernel = compile_kernel(
        emit_pointwise,
        len(arguments),
        name=name,
        lanes=math.gcd(tensors[0].shape[-1], MAX_LANES) if is_vectorizable else 1,
        is_broadcast=tuple(stride == 0 for stride in inner_strides[1:]),
        is_parallel=is_parallel,
    )
    return KernelCall(kernel, tuple(arguments), is_parallel)


def emit_pointwise(
    builder: KernelBuilder, *arguments: Value, name: str, lanes: int, is_broadcast: tuple[bool, ...], is_parallel: bool
) -> None:
    """Emit nested loops. The arguments are the shape, then an address and strides for the output and each input."""
    shape = arguments[:MAX_DIMENSIONS]
    tensor_starts = range(MAX_DIMENSIONS, len(arguments), 1 + MAX_DIMENSIONS)

    def emit_loop(axis: int, pointers: list[Pointer]) -> None:
        is_innermost = axis == MAX_DIMENSIONS - 1
        strides = [arguments[start + 1 + axis] for start in tensor_starts]
        for index in builder.serial_range(0, shape[axis], lanes if is_innermost else 1):
            output, *inputs = (pointer + index * stride for pointer, stride in zip(pointers, strides, strict=True))
            if not is_innermost:
                emit_loop(axis + 1, [output, *inputs])
                continue
            operands = [
                pointer[0].broadcast_to(lanes) if broadcast else pointer.load_vector(0, lanes)
                for pointer, broadcast in zip(inputs, is_broadcast, strict=True)
            ]
            output[0] = POINTWISE_OPERATORS[name](*operands)

    outer_count = shape[0] * shape[1] * shape[2]
    for item in builder.parallel_range(outer_count) if is_parallel else builder.serial_range(0, outer_count):
        indices = (item // (shape[1] * shape[2]), item // shape[2] % shape[1], item % shape[2])
        pointers = []
        for start in tensor_starts:
            pointers.append(Pointer(arguments[start], F32))
            for axis, index in enumerate(indices):
                pointers[-1] += index * arguments[start + 1 + axis]
        emit_loop(OUTER_DIMENSIONS, pointers)


def emit_reduction(builder: KernelBuilder, *arguments: Value, lanes: int, averages: bool) -> None:
    x_address, output_address, row_count, width = arguments
    for row in builder.serial_range(0, row_count):
        x = Pointer(x_address, F32) + row * width
        total = _compute_sum(x, width, lanes)
        Pointer(output_address, F32)[row] = total / width.convert_to(F32) if averages else total


def emit_layer_norm(
    builder: KernelBuilder,
    x_address: Value,
    weight_address: Value,
    bias_address: Value,
    output_address: Value,
    row_count: Value,
    width: Value,
    *,
    lanes: int,
    eps: float,
) -> None:
    weight = Pointer(weight_address, F32)
    bias = Pointer(bias_address, F32)
    for row in builder.serial_range(0, row_count):
        x = Pointer(x_address, F32) + row * width
        output = Pointer(output_address, F32) + row * width
        mean = _compute_sum(x, width, lanes) / width.convert_to(F32)
        variance = _compute_sum(x, width, lanes, squared_distance_from=mean) / width.convert_to(F32)
        scale = vector_math.compute_rsqrt((variance + eps).broadcast_to(lanes))
        for column in builder.serial_range(0, width, lanes):
            normalized = (x.load_vector(column, lanes) - mean) * scale
            output[column] = normalized * weight.load_vector(column, lanes) + bias.load_vector(column, lanes)


def _compute_sum(x: Pointer, width: Value, lanes: int, squared_distance_from: Value | None = None) -> Value:
    total = x.builder.create_accumulator(lanes)
    for column in x.builder.serial_range(0, width, lanes):
        values = x.load_vector(column, lanes)
        if squared_distance_from is not None:
            distances = values - squared_distance_from
            values = distances * distances
        total.value += values
    return total.value.sum_lanes()
