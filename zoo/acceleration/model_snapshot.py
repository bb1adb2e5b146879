"""Detects changes to a model, and finds the modules that a captured graph cannot stand in for."""

import inspect
import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from zoo.acceleration.linear import has_builtin_forward
from zoo.interfaces.modules import Attention, Block, FeedForward, Part, Position
from zoo.model.backbone import Backbone
from zoo.quantization.compact_weight import CompactWeight
from zoo.quantization.packed import Packed

POSITION_METHODS = ("embed", "rotate", "bias")
CALL_ATTRIBUTE = "_compiled_call_impl"  # `Module.compile` sets it, and `Module.__call__` then calls it.
REPLACEABLE_METHODS = ("forward", *POSITION_METHODS)
# These containers of every module cannot affect a forward pass, or are compared separately.
UNCOPIED_ATTRIBUTES = vars(nn.Module()).keys() - {"_modules", "_forward_hooks", "_forward_pre_hooks"}
SAMPLED_BYTES_PER_TENSOR = 64
CHECKSUM_BLOCK_WORDS = 256


class Interceptor(partial[Any]):
    """A method that graph capture has replaced for the duration of a step. It does not count as a user's patch."""


class ModelSnapshot:
    """The modules, hooks, attributes and tensor addresses of a model in eval mode, at one moment.

    It holds no reference to the root module, which the engine never calls and which owns the snapshot.

    Attributes:
        python_modules: The modules that must run in Python at every step: those with a hook or a patched method,
            and those that do not declare `supports_graph_capture`.
        has_observers: Whether there is a hook or a patched method, which must see every real pass and no other.
        has_global_hooks: Whether a forward hook is registered for all modules.
        subgraph_modules: Capturable modules that Python code calls, and that therefore get graphs of their own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._root_children = dict(model._modules)
        self.modules = [module for module in model.modules() if module is not model]
        self.python_modules = [module for module in self.modules if runs_in_python(module)]
        self.has_global_hooks = any(_get_global_hooks())
        self.has_observers = self.has_global_hooks or any(map(_is_observed, self.python_modules))
        self.subgraph_modules = _list_subgraph_modules(self.modules, set(self.python_modules))

        # A Python module reads its own attributes at every step, and may assign them. Only its structure matters.
        python_modules = set(self.python_modules)
        self._namespaces: list[Any] = [*_get_global_hooks()]
        self._tensor_namespaces: list[Any] = []
        tensors: list[Any] = []
        for module in self.modules:
            self._tensor_namespaces.append(module._parameters)
            if module in python_modules:
                self._namespaces += [module._modules, module._forward_hooks, module._forward_pre_hooks]
            else:
                self._namespaces.append(vars(module))
                self._tensor_namespaces.append(module._buffers)
                tensors += [value for value in vars(module).values() if isinstance(value, Tensor)]
        classes = {cls for module in self.modules for cls in type(module).__mro__[:-1]}
        self._namespaces += [vars(cls) for cls in classes]
        self._copies = [_copy_namespace(namespace) for namespace in self._namespaces]
        self._identities = self._list_identities()

        tensors += [tensor for tensor in self._iterate_tensors() if tensor is not None]
        self._original_tensors = tensors  # Keeps their ids unique.
        self._tensors = [tensor.stored if isinstance(tensor, CompactWeight) else tensor for tensor in tensors]
        self._tensors = [tensor for tensor in dict.fromkeys(self._tensors) if type(tensor) in (Tensor, nn.Parameter)]
        self._versioned_tensors = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._layouts = self._list_layouts()

    def matches_model(self, model: nn.Module) -> bool:
        """Return whether `model` still runs the same operators on the same memory. Tensor values may have changed."""
        if self._list_identities() != self._identities or model._modules != self._root_children:
            return False
        try:
            return self._namespaces == self._copies and self._list_layouts() == self._layouts
        except RuntimeError, ValueError:  # A tensor or an array was replaced, so `==` compared its elements.
            return False

    def count_inplace_edits(self) -> int:
        """Return a number that grows with each in-place operator on a weight. Edits through `.data` escape it."""
        return sum([tensor._version for tensor in self._versioned_tensors])

    def sample_weights(self) -> list[Tensor]:
        """Return a few bytes of every tensor: a cheap way to detect an edit through `.data` of a whole tensor."""
        return [torch.cat(views) for views in self._sample_views]

    def compute_weight_checksum(self) -> int:
        """Return a checksum of every tensor's contents. It reads all weights once, as a decode step does."""
        checksums = [_compute_checksum(tensor) for tensor in self._tensors if tensor.numel()]
        return hash(tuple(torch.stack([checksum.to(checksums[0].device) for checksum in checksums]).tolist()))

    @cached_property
    def _sample_views(self) -> list[list[Tensor]]:
        views_by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in self._tensors:
            if tensor.is_contiguous() and tensor.numel():
                stride = tensor.nbytes // SAMPLED_BYTES_PER_TENSOR | 1  # Odd, to visit every byte of an element.
                views_by_device.setdefault(tensor.device, []).append(_view_as_bytes(tensor)[::stride])
        return list(views_by_device.values())

    def _iterate_tensors(self) -> Iterator[Tensor | None]:
        return chain.from_iterable(map(dict.values, self._tensor_namespaces))

    def _list_identities(self) -> list[Any]:
        python_module_states = [
            (module.training, *map(vars(module).get, REPLACEABLE_METHODS)) for module in self.python_modules
        ]
        return [list(map(id, self._iterate_tensors())), list(map(type, self.modules)), python_module_states]

    def _list_layouts(self) -> list[Any]:
        return [list(map(Tensor.data_ptr, self._tensors)), list(map(Tensor.stride, self._tensors))]


def runs_in_python(module: nn.Module) -> bool:
    """Return whether `module` must be called at every step, so that no graph can stand in for it."""
    return _is_observed(module) or not _declares_graph_capture(module)


def _get_global_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def _is_observed(module: nn.Module) -> bool:
    """Return whether `module` has a forward hook, or a method that was replaced on the instance or on its class."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    cls = type(module)
    for name, value in vars(module).items():
        is_method = callable(value) and (name == CALL_ATTRIBUTE or inspect.isfunction(getattr(cls, name, None)))
        if is_method and not isinstance(value, Interceptor) and not (name == "forward" and has_builtin_forward(module)):
            return True
    method_names = REPLACEABLE_METHODS if isinstance(module, Position) else ("forward",)
    return any(_is_patched_on_class(cls, name) for name in method_names)


def _is_patched_on_class(cls: type, method_name: str) -> bool:
    """Return whether the method was defined outside the body of the class that holds it."""
    owner = next(base for base in cls.__mro__ if method_name in vars(base))
    if owner is nn.Module:
        return False
    method = vars(owner)[method_name]
    while getattr(method, "__globals__", {}).get("__name__", "").startswith("zoo.") and hasattr(method, "__wrapped__"):
        method = method.__wrapped__  # One of the core's own decorators.
    code = getattr(method, "__code__", None)
    return code is None or code.co_qualname != f"{owner.__qualname__}.{method_name}"


def _declares_graph_capture(module: nn.Module) -> bool:
    if any(type(tensor) not in (nn.Parameter, Tensor, CompactWeight) for tensor in module.parameters(recurse=False)):
        return False  # A tensor subclass can run any code.
    if type(module) is Position:  # The base class changes nothing.
        return True
    if hasattr(type(module), "supports_graph_capture"):
        return bool(module.supports_graph_capture)
    return type(module) in (Backbone, Packed) or type(module).__module__.startswith("torch.nn.modules.")


def _list_subgraph_modules(modules: list[nn.Module], python_modules: set[nn.Module]) -> list[nn.Module]:
    subgraph_modules: list[nn.Module] = []
    for module in modules:
        children = list(_iterate_child_parts(module))
        if module in python_modules:
            subgraph_modules += [child for child in children if isinstance(child, Block | Attention | FeedForward)]
        if isinstance(module, FeedForward):  # Experts, which are called inside a graph break.
            subgraph_modules += [child for child in children if isinstance(child, FeedForward)]
        if isinstance(module, Backbone) and module.stack in python_modules:
            subgraph_modules += module.blocks
    return [module for module in dict.fromkeys(subgraph_modules) if module not in python_modules]


def _iterate_child_parts(module: nn.Module) -> Iterator[Part]:
    for child in module.children():
        if isinstance(child, Part):
            yield child
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _iterate_child_parts(child)


def _copy_namespace(namespace: Any) -> dict[Any, Any]:
    return {name: item if name in UNCOPIED_ATTRIBUTES else _copy_containers(item) for name, item in namespace.items()}


def _copy_containers(value: Any) -> Any:
    """Copy nested lists, dicts and sets, so that `==` detects an in-place change. Other objects are shared."""
    if isinstance(value, dict):
        return _copy_namespace(value)
    if type(value) is list:
        return [_copy_containers(item) for item in value]
    return set(value) if type(value) is set else value


def _view_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _compute_checksum(tensor: Tensor) -> Tensor:
    """Sum the words of each block, and weight the sums by position, so that exchanging two rows changes the result."""
    words = _view_as_bytes(tensor)
    if len(words) % 8 == 0 and words.storage_offset() % 8 == 0:
        words = words.view(torch.int64)
    block_sums = words.view(-1, math.gcd(len(words), CHECKSUM_BLOCK_WORDS)).sum(1)
    return (block_sums * torch.arange(1, 2 * len(block_sums), 2, device=words.device)).sum()


def are_samples_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Compare two results of `ModelSnapshot.sample_weights`."""
    return len(first) == len(second) and all(torch.equal(*pair) for pair in zip(first, second, strict=True))
