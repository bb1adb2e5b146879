"""Observes modules: hooks on their calls, and snapshots of everything that they hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


@contextmanager
def register_forward_hooks(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(module, inputs, output)` after each call of one of `modules`, inside the context."""
    with ExitStack() as cleanup:
        for module in modules:
            cleanup.enter_context(module.register_forward_hook(hook))
        yield


def collect_attributes(parts: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return the parameters, buffers and plain attributes of `parts` and their submodules, by dotted name."""
    attributes = {}
    for address, part in parts.items():
        for path, module in part.named_modules(prefix=address):
            plain_attributes = {name: value for name, value in vars(module).items() if name not in TORCH_ATTRIBUTES}
            for name, value in (plain_attributes | module._parameters | module._buffers).items():
                attributes[f"{path}.{name}"] = value
    return attributes


def snapshot_attributes(parts: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Return copies of the values of `collect_attributes`, which later in-place changes do not affect."""
    return {name: _copy_value(value) for name, value in collect_attributes(parts).items()}


def are_values_equal(first: Any, second: Any) -> bool:
    """Return whether two values of a snapshot are equal, comparing tensors by value."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(are_values_equal, first, second, strict=True))
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
    return first is second or first == second


def _copy_value(value: Any) -> Any:
    if isinstance(value, dict):
        return [_copy_value(item) for item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_copy_value(element) for element in value]
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value
