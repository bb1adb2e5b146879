"""Defers the random initialization that `nn.Linear` and `nn.Embedding` run in their constructors.

Constructors still run on real tensors. But a weight that a checkpoint or the variant's `init` will set is never drawn
and its pages are not written, so a model's size is known before it takes memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FILL_FUNCTIONS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_)
METADATA_ATTRIBUTES = frozenset(
    {"dim", "size", "numel", "shape", "ndim", "dtype", "device", "requires_grad", "grad_fn", "is_leaf"}
)


class DeferredInitMode(TorchFunctionMode):
    """Inside this mode, a parameter's first random fill runs only when something reads or changes its values."""

    def __init__(self) -> None:
        super().__init__()
        self._pending_fills: dict[int, Callable[[], object]] = {}  # by the parameter's id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(_iterate_tensors([args, list(kwargs.values())]))
        if func in FILL_FUNCTIONS:
            target = tensors[0]
            if isinstance(target, nn.Parameter) and id(target) not in self._pending_fills:
                self._pending_fills[id(target)] = partial(func, *args, **kwargs)
                return target
        accessed = func.__self__ if func.__name__ == "__get__" else func  # A property arrives as its getter.
        if accessed.__name__ not in METADATA_ATTRIBUTES:
            for tensor in tensors:
                if fill := self.pop_fill(tensor):
                    fill()
        return func(*args, **kwargs)

    def pop_fill(self, tensor: Tensor) -> Callable[[], object] | None:
        """Remove and return the deferred fill of `tensor`, or return None if it has none."""
        return self._pending_fills.pop(id(tensor), None)


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _iterate_tensors(element)
