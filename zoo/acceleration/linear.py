"""Routes a model's `nn.Linear`, `nn.Dropout` and `nn.GELU` layers to faster implementations.

Each layer gets a `forward` attribute of its own. Its class, parameters and hooks stay as they are, so tools that
match `type(module) is nn.Linear` still find it.
"""

import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from zoo.hardware import apply_cgroup_thread_limit, prefer_huge_pages
from zoo.kernels.linear import compute_linear
from zoo.kernels.pointwise import compute_pointwise, supports_pointwise
from zoo.quantization.compact_weight import CompactWeight
from zoo.quantization.packed import Packed

type WeightOverride = Callable[[nn.Module, Tensor, Tensor], Tensor | Packed]

weight_override: ContextVar[WeightOverride | None] = ContextVar("weight_override", default=None)
"""If set, it is called as `(layer, weight, x)` for each float CPU weight, and returns the weight to use instead."""

INT16_VALUE_COUNT = 2**16


class AcceleratedForward:
    """The `forward` attribute of one module. It holds the module weakly, so that `del model` frees the weights."""

    stock_forward: Any  # The method of the torch class that it replaces.

    def __init__(self, module: nn.Module) -> None:
        self.get_module: Callable[[], Any] = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get_module(),)

    def __call__(self, input: Tensor) -> Tensor:  # The parameter has torch's name, for keyword calls.
        module = self.get_module()
        class_forward = type(module).forward
        if class_forward is not type(self).stock_forward:  # The user has replaced or patched the class.
            return class_forward(module, input)
        return self.compute_output(module, input)

    def compute_output(self, module: Any, x: Tensor) -> Tensor:
        raise NotImplementedError


class LinearForward(AcceleratedForward):
    stock_forward = nn.Linear.forward

    def compute_output(self, module: Any, x: Tensor) -> Tensor:
        parameters = module._parameters  # Several times faster than attribute access.
        weight = parameters["weight"] if "weight" in parameters else module.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401
        override = None if torch.compiler.is_compiling() else weight_override.get()
        if override is not None and type(weight) in (nn.Parameter, CompactWeight) and weight.is_cpu:
            weight = override(module, weight, x)
        return apply_linear(x, weight, bias)


class DropoutForward(AcceleratedForward):
    """On a CPU, drawing random numbers dominates dropout, so each 64-bit draw serves four elements."""

    stock_forward = nn.Dropout.forward

    def compute_output(self, module: Any, x: Tensor) -> Tensor:
        if not (module.training and module.p):
            return x
        is_plain_cpu_tensor = x.is_cpu and type(x) is Tensor and not torch.compiler.is_compiling()
        if not is_plain_cpu_tensor or module.inplace or not 0.01 < module.p < 0.99:
            return nn.Dropout.forward(module, x)
        draws = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        draws = draws.view(torch.int16)[: x.numel()].view(x.shape)
        dropped_value_count = round(module.p * INT16_VALUE_COUNT)
        keep_mask = draws >= dropped_value_count - INT16_VALUE_COUNT // 2
        return x * keep_mask.to(x.dtype).div_(1 - dropped_value_count / INT16_VALUE_COUNT)


class GELUForward(AcceleratedForward):
    """On a CPU, torch's tanh approximation takes a twentieth of a prefill."""

    stock_forward = nn.GELU.forward

    def compute_output(self, module: Any, x: Tensor) -> Tensor:
        if module.approximate == "tanh" and supports_pointwise(x):
            return compute_pointwise("tanh_gelu", x)
        return nn.GELU.forward(module, x)


def accelerate_model(model: nn.Module) -> None:
    """Give each `nn.Linear`, `nn.Dropout` and `nn.GELU` of `model` its faster `forward`."""
    apply_cgroup_thread_limit()
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear:
            vars(module)["forward"] = LinearForward(module)
            prefer_huge_pages(module.weight)
        elif type(module) is nn.Dropout:
            vars(module)["forward"] = DropoutForward(module)
        elif type(module).forward is GELUForward.stock_forward:
            vars(module)["forward"] = GELUForward(module)


def has_builtin_forward(module: nn.Module) -> bool:
    """Return whether the `forward` attribute of `module` comes from `accelerate_model`, and not from the user."""
    forward = vars(module).get("forward")
    return isinstance(forward, AcceleratedForward) and type(module).forward is type(forward).stock_forward


def apply_linear(x: Tensor, weight: Tensor | Packed, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)` by the fastest implementation for these operands."""
    if isinstance(weight, Packed):
        return weight.apply_linear(x, bias)
    if isinstance(weight, CompactWeight):
        return compute_linear(x, weight.stored, bias, widen=True)
    return compute_linear(x, weight, bias)
