"""Runs a model without its weights, and counts the FLOPs of its matrix multiplications and convolutions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from zoo.interfaces.modules import Part

# The operators that multiply matrices, each with the index of its left operand.
LEFT_OPERAND_INDICES = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
MAX_DENSE_PLACEHOLDER_SIZE = 2**16


class FlopCounter:
    """Counts a multiply-add as 2 FLOPs. Elementwise operators are not counted, as in `torch.utils.flop_counter`."""

    def __init__(self) -> None:
        self.linear_flops = 0.0
        self.other_flops = 0.0

    @property
    def total_flops(self) -> float:
        """All FLOPs so far."""
        return self.linear_flops + self.other_flops


@contextmanager
def count_flops(model: nn.Module, dtype: torch.dtype) -> Iterator[FlopCounter]:
    """Let `model`, which may be on the meta device, run on CPU inputs as if its weights were zeros of `dtype`.

    Activations are real tensors, so a part may branch on their values, as a router does.
    """
    counter = FlopCounter()
    with ExitStack() as contexts:
        for module in model.modules():
            if isinstance(module, Part) and module.active_share != 1:
                _apply_active_share(module, counter, contexts)
        contexts.enter_context(torch.no_grad())
        contexts.enter_context(ZeroWeightsMode(counter, dtype))
        contexts.enter_context(MatmulCountingMode(counter))
        yield counter


class ZeroWeightsMode(TorchFunctionMode):
    """Replaces weights with zeros that take no memory, and counts linear layers and attention without running them."""

    def __init__(self, counter: FlopCounter, dtype: torch.dtype) -> None:
        super().__init__()
        self._counter = counter
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._replace_weight, (args, kwargs or {}))
        if func is F.linear and len(args) >= 2 and args[1].ndim == 2:
            x, weight = args[:2]
            self._counter.linear_flops += 2 * x.numel() * len(weight)
            return x.new_zeros(*x.shape[:-1], len(weight))
        if func is F.embedding:
            ids, table = args[:2]
            return table.new_zeros(*ids.shape, table.shape[1])
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            q, k, v = args[:3]
            self._counter.other_flops += 2 * q.shape[:-1].numel() * k.shape[-2] * (k.shape[-1] + v.shape[-1])
            return q.new_zeros(*q.shape[:-1], v.shape[-1])
        return func(*args, **kwargs)

    def _replace_weight(self, tensor: Tensor) -> Tensor:
        if not (tensor.is_meta or isinstance(tensor, nn.Parameter)):
            return tensor
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.numel() <= MAX_DENSE_PLACEHOLDER_SIZE:
            return torch.zeros(tensor.shape, dtype=dtype)
        return torch.zeros((), dtype=dtype).expand(tensor.shape)


class MatmulCountingMode(TorchDispatchMode):
    """Counts the matrix multiplications and convolutions that parts compute themselves."""

    def __init__(self, counter: FlopCounter) -> None:
        super().__init__()
        self._counter = counter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # Otherwise PyTorch imports its compiler, which takes a second.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in LEFT_OPERAND_INDICES:
            self._counter.other_flops += 2 * output.numel() * args[LEFT_OPERAND_INDICES[name]].shape[-1]
        elif name == "convolution":
            self._counter.other_flops += 2 * output.numel() * args[1].shape[1:].numel()
        return output


def _apply_active_share(part: Part, counter: FlopCounter, contexts: ExitStack) -> None:
    """Count the linear layers of each call of `part` by its declared `active_share`, whichever of them run."""
    flops_per_token = 2 * _count_active_weights(part)
    start_flops: list[float] = []

    def record_start(_part: nn.Module, _args: Any) -> None:
        start_flops.append(counter.linear_flops)

    def replace_count(_part: nn.Module, _args: Any, output: Tensor) -> None:
        counter.linear_flops = start_flops.pop() + flops_per_token * output.shape[:-1].numel()

    contexts.enter_context(part.register_forward_pre_hook(record_start))
    contexts.enter_context(part.register_forward_hook(replace_count))


def _count_active_weights(module: nn.Module) -> float:
    if isinstance(module, nn.Linear):
        return module.in_features * module.out_features
    active_share = module.active_share if isinstance(module, Part) else 1
    return active_share * sum(_count_active_weights(child) for child in module.children())
