"""Dispatch modes that watch a forward pass, to find out whether and how it can be replayed."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HOST_READ_FUNCTIONS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__"}
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Code asks for these in order to write to them, so two equal calls must not share a result.
FRESH_MEMORY_OPERATORS = ("empty", "zeros", "ones", "full", "clone", "lift_fresh")

graph_break_handler: ContextVar[Callable[..., Any] | None] = ContextVar("graph_break_handler", default=None)
"""While a pass is watched, this is called as `(function, args, kwargs)` in place of each function that must run in
Python."""


class StaleGraphError(Exception):
    """A capture or a replay could not finish the step, which must now run eagerly."""


class DataDependenceMode(TorchDispatchMode):
    """Notices operators whose shapes, or whose effect on Python control flow, depend on tensor values."""

    def __init__(self) -> None:
        super().__init__()
        self.is_capturable = True
        self._host_read_mode = HostReadMode(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # Otherwise torch spends a second on importing its compiler.
        return False

    def start_watching(self) -> None:
        self._host_read_mode.__enter__()
        self.__enter__()

    def stop_watching(self) -> None:
        self.__exit__(None, None, None)
        self._host_read_mode.__exit__(None, None, None)

    @contextmanager
    def pause_watching(self) -> Iterator[None]:
        """Run the block unwatched."""
        self.stop_watching()
        try:
            yield
        finally:
            self.start_watching()

    def reject_capture(self) -> None:
        """Note, before it runs, an operation that a graph cannot hold."""
        self.is_capturable = False

    def inspect_function(self, function: Any, kwargs: dict[str, Any]) -> None:
        """Notice the ways in which values reach Python without an operator."""
        if getattr(function, "__name__", "") in HOST_READ_FUNCTIONS:
            self.reject_capture()

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that is not a view."""
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:  # A view of fixed memory needs no replay.
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # The recorder's own reads of addresses are no host reads.
            if DATA_DEPENDENT_TAGS.intersection(func.tags):
                has_mask = any(tensor.dtype is torch.bool for tensor in list_tensors(args[1:]))
                if func.overloadpacket.__name__ != "index" or has_mask:
                    self.reject_capture()
            return self.run_operator(func, args, kwargs) if self.is_capturable else func(*args, **kwargs)


class HostReadMode(TorchFunctionMode):
    """Shows each torch function to a `DataDependenceMode`."""

    def __init__(self, watcher: DataDependenceMode) -> None:
        super().__init__()
        self._watcher = weakref.proxy(watcher)  # The watcher owns this mode.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._watcher.inspect_function(func, kwargs)
        return func(*args, **kwargs)


class OperatorRecorder(DataDependenceMode):
    """Passes each operator to `record_operator`, except repeats of an earlier one, such as each layer's RoPE angles.

    Args:
        mutable_storages: The storages, other than the pass's own results, that operators may write to.
    """

    def __init__(self, mutable_storages: set[int]) -> None:
        super().__init__()
        self._mutable_storages = mutable_storages
        self._local_storages: set[int] = set()
        self._shared_storages: set[int] = set()  # Results that were returned more than once.
        self._shares_results = True
        self._results: dict[Hashable, Any] = {}
        self._keys_by_storage = defaultdict[int, list[Hashable]](list)
        self._live_values: list[Any] = []  # While they are alive, an address identifies one tensor.

    def record_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Handle an operator that a replay must repeat."""

    def record_external_write(self, tensors: list[Tensor]) -> None:
        """Note that code outside the recording fills `tensors` at every step."""
        self._live_values.append(tensors)
        self._local_storages |= collect_storages(tensors)
        self._forget_results(collect_storages(tensors))

    @contextmanager
    def isolate_results(self) -> Iterator[None]:
        """Keep operators after the block from reusing its results, and those inside from reusing earlier ones."""
        self._shares_results = False
        try:
            yield
        finally:
            self._shares_results = True

    def list_used_storages(self) -> set[int]:
        """Return the storages that any recorded operator or external call reads or writes."""
        return collect_storages(self._live_values)

    def release_tensors(self) -> None:
        """Drop the references that only recording needs."""
        self._results.clear()
        self._live_values.clear()

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator._schema.is_mutable:
            return self._run_mutation(operator, args, kwargs)
        arguments = flatten_lists([args, list(kwargs.values())])
        key = (operator, *kwargs, *map(_identify_argument, arguments))
        if self._shares_results and key in self._results:
            self._shared_storages |= collect_storages(self._results[key])
            return self._results[key]

        result = operator(*args, **kwargs)
        result_storages = collect_storages(result)
        argument_storages = collect_storages(arguments)
        if result_storages <= argument_storages:  # A view that is not tagged as one.
            return result
        self._local_storages |= result_storages
        self._live_values.append((result, arguments))
        name = operator.overloadpacket.__name__
        if "empty" not in name:
            self.record_operator(operator, args, kwargs, result)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_fresh = any(word in name for word in FRESH_MEMORY_OPERATORS)
        if self._shares_results and not (is_random or is_fresh or argument_storages & self._mutable_storages):
            self._results[key] = result
            for storage in result_storages | argument_storages:
                self._keys_by_storage[storage].append(key)
        return result

    def _run_mutation(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        parameters = operator._schema.arguments
        values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written_values = [values.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
        written_storages = collect_storages(written_values)
        if written_storages & self._shared_storages:
            raise StaleGraphError
        changes_metadata = torch.Tag.inplace_view in operator.tags
        if changes_metadata or not written_storages <= self._local_storages | self._mutable_storages:
            self.reject_capture()
            return operator(*args, **kwargs)
        self._forget_results(written_storages)
        result = operator(*args, **kwargs)
        self._live_values.append((result, args, list(kwargs.values())))
        self._local_storages |= collect_storages(result) - self._mutable_storages
        self.record_operator(operator, args, kwargs, result)
        return result

    def _forget_results(self, storages: set[int]) -> None:
        for storage in storages:
            for key in self._keys_by_storage.pop(storage, ()):
                self._results.pop(key, None)


def depends_on_values(run: Callable[[], object]) -> bool:
    """Return whether other tensor values could make `run` use other operators or shapes, outside graph breaks."""
    mode = DataDependenceMode()

    def run_unwatched(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with mode.pause_watching(), handle_graph_breaks(None):
            return function(*args, **kwargs)

    mode.start_watching()
    try:
        with handle_graph_breaks(run_unwatched):
            run()
    finally:
        mode.stop_watching()
    return not mode.is_capturable


@contextmanager
def handle_graph_breaks(handler: Callable[..., Any] | None) -> Iterator[None]:
    """Set `graph_break_handler` inside the block."""
    token = graph_break_handler.set(handler)
    try:
        yield
    finally:
        graph_break_handler.reset(token)


def flatten_lists(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_lists(item)]
    return [value]


def list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten_lists(value) if isinstance(leaf, Tensor)]


def get_storage_address(tensor: Tensor) -> int:
    """Return a number that identifies the memory of `tensor` and of all its views."""
    return tensor.untyped_storage()._cdata


def collect_storages(value: Any) -> set[int]:
    return {get_storage_address(tensor) for tensor in list_tensors(value)}


def _identify_argument(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return get_storage_address(value), value.storage_offset(), value.shape, value.stride(), value.dtype
    return repr(value)
