"""Captures and replays a decode step on a CPU, as CUDA graphs do on a GPU.

Between two matrix multiplications, Python and torch's dispatcher take about as long as an int8 matrix does. A replay
makes the same kernel calls on the same weights from compiled code.
"""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.acceleration.graph import CacheTensors, CapturedGraph
from zoo.acceleration.recorder import OperatorRecorder, collect_storages, get_storage_address, list_tensors
from zoo.kernels.compiler import KernelCall, convert_to_integers, recorded_steps
from zoo.kernels.interpreter import FIRST_ARGUMENT, get_interpreter_kernel
from zoo.kernels.pointwise import lower_operator
from zoo.kernels.relocation import ARGUMENT_ADDRESS, RelocatedArgument
from zoo.kernels.state_operators import lower_row_copy


class CacheReference(NamedTuple):
    """A cache tensor or a view of it. The cache may be another one, with more slots, at each replay."""

    key: Hashable
    layout: tuple[torch.Size, tuple[int, ...], int] | None  # A view's shape, strides and offset.

    def resolve_tensor(self, cache_tensors: CacheTensors) -> Tensor:
        tensor = cache_tensors[self.key]
        if self.layout is None:
            return tensor
        shape, strides, offset = self.layout
        row_count = len(tensor) if strides[0] else shape[0]  # A view has all slots, unless it broadcasts.
        return tensor.as_strided((row_count, *shape[1:]), strides, offset)


class CacheBinding:
    """The cache tensors of the replay in progress."""

    tensors: CacheTensors = {}


class CPURecorder(OperatorRecorder):
    """Turns each operator into calls of compiled kernels where they exist, and into a Python callable otherwise.

    Args:
        cache_tensors: The KV cache and the recurrent state.
        binding: Where the callables find the cache.
        lowers_operators: Whether to use kernels for elementwise operators. Their rounding differs from torch's.
    """

    def __init__(self, cache_tensors: CacheTensors, binding: CacheBinding, lowers_operators: bool) -> None:
        self._cache_entries = {get_storage_address(tensor): (key, tensor) for key, tensor in cache_tensors.items()}
        super().__init__(set(self._cache_entries))
        self.steps: list[Any] = []
        self.nbytes = 0
        self._binding = binding
        self._lowers_operators = lowers_operators

    def create_cache_reference(self, value: Any) -> Any:
        """Return `value` with a `CacheReference` in place of each view of a cache tensor."""
        if type(value) is list:
            return [self.create_cache_reference(item) for item in value]
        if not isinstance(value, Tensor) or get_storage_address(value) not in self._cache_entries:
            return value
        key, tensor = self._cache_entries[get_storage_address(value)]
        if (value.shape, value.stride()) == (tensor.shape, tensor.stride()):
            return CacheReference(key, None)
        slot_stride = 0 if value.stride()[:1] == (0,) else tensor.stride(0)
        if slot_stride and value.shape[:1] != tensor.shape[:1]:
            self.reject_capture()
        return CacheReference(key, (value.shape, (slot_stride, *value.stride()[1:]), int(value.storage_offset())))

    def record_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_mutation = operator._schema.is_mutable
        argument_storages = collect_storages([args, list(kwargs.values())])
        if not is_mutation:
            self.nbytes += sum(tensor.nbytes for tensor in list_tensors(result))
        output = None if is_mutation else result

        name = operator.overloadpacket.__name__.removesuffix("_")
        if not argument_storages.isdisjoint(self._cache_entries):
            arguments = self.create_cache_reference(list(args))
            if not collect_storages(list(kwargs.values())).isdisjoint(self._cache_entries):
                self.reject_capture()
            kernel_calls = None
            if type(arguments[0]) is CacheReference and arguments[0].layout is None and not kwargs:
                kernel_calls = _lower_slot_copy(name, args, result)
            self.steps += kernel_calls or [
                partial(_run_cache_operator, self._binding, output, operator, arguments, kwargs)
            ]
            return
        kernel_calls = lower_operator(name, args, kwargs, result) if self._lowers_operators else None
        self.steps += kernel_calls or [partial(_run_operator, output, operator, args, kwargs)]

    def release_tensors(self) -> None:
        super().release_tensors()
        self._cache_entries = {}


class CPUGraph(CapturedGraph):
    """Runs consecutive kernel calls from one table, without returning to Python. It can be replayed on any cache."""

    recorder: CPURecorder

    def __init__(self, inputs: list[Tensor], cache_tensors: CacheTensors, lowers_operators: bool = True) -> None:
        super().__init__([tensor.clone() for tensor in inputs])
        self._binding = CacheBinding()
        self.recorder = CPURecorder(cache_tensors, self._binding, lowers_operators)
        self._cache_addresses: list[tuple[NDArray[np.int64], int, Hashable]] = []  # A table, an index and a key.
        self._storages: dict[int, torch.UntypedStorage] = {}  # The memory that the tables point into.

    @property
    def nbytes(self) -> int:
        return self.recorder.nbytes + self.output.nbytes

    def begin_span(self) -> None:
        self._token = recorded_steps.set(self.recorder.steps)
        self.recorder.start_watching()

    def end_span(self) -> None:
        self.recorder.stop_watching()
        recorded_steps.reset(self._token)
        for is_kernel, group in groupby(self.recorder.steps, lambda step: isinstance(step, KernelCall)):
            steps = list(group)
            self.steps += [self._join_kernel_calls(steps)] if is_kernel else steps
        self.recorder.steps = []

    def finish_capture(self) -> None:
        read_storages = self.recorder.list_used_storages() | self._storages.keys() | {get_storage_address(self.output)}
        self.read_input_indices = [
            index for index, tensor in enumerate(self.inputs) if get_storage_address(tensor) in read_storages
        ]
        super().finish_capture()

    def replay_step(self, inputs: list[Tensor], cache_tensors: CacheTensors) -> Tensor:
        for table, index, key in self._cache_addresses:
            table[index] = cache_tensors[key].data_ptr()
        self._binding.tensors = cache_tensors
        try:
            return super().replay_step(inputs, cache_tensors)
        finally:
            self._binding.tensors = {}

    def _join_kernel_calls(self, calls: list[KernelCall]) -> Callable[[], None]:
        """Return a function that runs `calls` through the interpreter kernel."""
        table = np.zeros(sum(FIRST_ARGUMENT + len(call.arguments) for call in calls), np.int64)
        start = 0
        for call, next_call in zip_longest(calls, calls[1:]):
            has_barrier = next_call is not None and (call.parallel or next_call.parallel)
            header = [call.kernel.body_address, call.parallel, has_barrier, len(call.arguments)]
            arguments = [0 if isinstance(argument, RelocatedArgument) else argument for argument in call.arguments]
            record = header + convert_to_integers(arguments)
            table[start : start + len(record)] = record
            for index, argument in enumerate(call.arguments, start + FIRST_ARGUMENT):
                reference = self.recorder.create_cache_reference(argument)
                if isinstance(reference, CacheReference):
                    self._cache_addresses.append((table, index, reference.key))
                    if reference.layout is not None:
                        self.recorder.reject_capture()
                elif isinstance(argument, RelocatedArgument):
                    argument.relocation[ARGUMENT_ADDRESS] = table.ctypes.data + index * table.itemsize
                elif isinstance(argument, Tensor):
                    self._storages[get_storage_address(argument)] = argument.untyped_storage()
            start += len(record)
        return partial(_run_table, table, table.ctypes.data, len(calls), any(call.parallel for call in calls))


def _lower_slot_copy(name: str, args: Any, result: Tensor) -> list[KernelCall] | None:
    """Return the kernel calls for reading or writing whole slots of a cache tensor, if that is what `name` does."""
    if name == "index_select" and args[1] == 0:
        return lower_row_copy(args[0], args[2], result, scatters=False)
    if name == "index_copy" and args[1] == 0:
        return lower_row_copy(args[0], args[2], args[3], scatters=True)
    return None


def _run_table(table: NDArray[np.int64], address: int, call_count: int, is_parallel: bool) -> None:
    get_interpreter_kernel().launch(torch.get_num_threads() if is_parallel else 1, address, call_count)


def _run_operator(output: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run `operator`, and copy its results to `output`, unless that is None."""
    result = operator(*args, **kwargs)
    if isinstance(output, Tensor):
        output.copy_(result)
    elif output is not None:
        for output_tensor, result_tensor in zip(output, result, strict=True):
            if output_tensor is not None:
                output_tensor.copy_(result_tensor)


def _run_cache_operator(binding: CacheBinding, output: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    _run_operator(output, operator, _resolve_references(args, binding.tensors), kwargs)


def _resolve_references(value: Any, cache_tensors: CacheTensors) -> Any:
    if type(value) is list:
        return [_resolve_references(item, cache_tensors) for item in value]
    return value.resolve_tensor(cache_tensors) if type(value) is CacheReference else value
