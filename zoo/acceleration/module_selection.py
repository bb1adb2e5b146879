"""Calls modules that a tensor selects, such as experts, without leaving a CPU graph.

Modules that differ only in their weights make the same kernel calls. The graph holds the calls of one of them, and at
each replay a kernel first points their weight arguments at the selected module's tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from zoo.acceleration.cpu_graph import CPURecorder
from zoo.acceleration.linear import weight_override
from zoo.acceleration.model_snapshot import CALL_ATTRIBUTE, runs_in_python
from zoo.acceleration.python_call import graph_break
from zoo.acceleration.recorder import StaleGraphError, get_storage_address, graph_break_handler, handle_graph_breaks
from zoo.kernels.compiler import KernelCall, check_indices
from zoo.kernels.relocation import BYTE_OFFSET, COLUMN, RELOCATION_WIDTH, RelocatedArgument, create_relocation_call
from zoo.model.context import Context
from zoo.quantization.compact_weight import CompactWeight

IGNORED_ATTRIBUTES = {*vars(nn.Module()), "forward", CALL_ATTRIBUTE, "zoo_origin"} - {"training"}
IMMUTABLE_TYPES = (type(None), bool, int, float, str, torch.Size, torch.dtype)


class NotRelocatableError(Exception):
    """The call of a module does more than launch kernels."""


def call_selected_modules(modules: Sequence[nn.Module], indices: Tensor, x: Tensor, ctx: Context) -> list[Tensor]:
    """Return `modules[index](x, ctx)` for each element of the int64 vector `indices`.

    A part that supports graph capture may call it, although the choice depends on tensor values. The modules must
    return the same shape, and must not call `ctx.state`.

    Raises:
        IndexError: If an index is negative, or not below `len(modules)`.
    """
    recorder = _get_relocating_recorder()
    if recorder is not None and _differ_only_in_weights(modules):
        first_step = len(recorder.steps)
        try:
            return _record_relocated_calls(recorder, modules, indices, x, ctx)
        except NotRelocatableError:
            del recorder.steps[first_step:]
    return _call_in_python(modules, indices, x, ctx)


def _get_relocating_recorder() -> CPURecorder | None:
    if torch.compiler.is_compiling() or graph_break_handler.get() in (None, _reject_graph_break):
        return None
    mode = _get_current_dispatch_mode()
    has_all_weights = weight_override.get() is None  # Draft weights exist only for the modules that have run.
    return mode if isinstance(mode, CPURecorder) and has_all_weights else None


@graph_break
def _call_in_python(modules: Sequence[nn.Module], indices: Tensor, x: Tensor, ctx: Context) -> list[Tensor]:
    check_indices(indices, len(modules))
    return [modules[index](x, ctx) for index in indices.tolist()]


def _record_relocated_calls(
    recorder: CPURecorder, modules: Sequence[nn.Module], indices: Tensor, x: Tensor, ctx: Context
) -> list[Tensor]:
    check_indices(indices, len(modules))
    with recorder.pause_watching():
        index_values = indices.tolist()
        weights = [_list_tensors(module) for module in modules]
        addresses = torch.tensor([[tensor.data_ptr() for tensor in row] for row in weights], device="cpu")
        pass_state, shared = ctx.get_pass_state()

    outputs = []
    for index_tensor, index in zip(indices.unbind(), index_values, strict=True):
        first_step = len(recorder.steps)
        try:
            with handle_graph_breaks(_reject_graph_break), recorder.isolate_results():
                outputs.append(modules[index](x, ctx))
        finally:
            new_state, new_shared = ctx.get_pass_state()
            if new_state != pass_state or list(map(id, new_shared.values())) != list(map(id, shared.values())):
                raise StaleGraphError
        with recorder.pause_watching():
            recorder.steps[first_step:] = _relocate_calls(
                recorder.steps[first_step:], weights[index], index_tensor, addresses
            )
    return outputs


def _relocate_calls(calls: list[Any], weights: list[Tensor], index: Tensor, addresses: Tensor) -> list[KernelCall]:
    """Return `calls` with each view of `weights` relocated, after the call that does the relocation."""
    if not all(isinstance(call, KernelCall) for call in calls):
        raise NotRelocatableError
    columns = {get_storage_address(tensor): column for column, tensor in enumerate(weights)}
    relocations = torch.zeros(
        sum(len(call.arguments) for call in calls), RELOCATION_WIDTH, dtype=torch.int64, device="cpu"
    )
    relocation_count = 0
    relocated_calls = []
    for call in calls:
        arguments = list(call.arguments)
        for argument_index, argument in enumerate(arguments):
            if isinstance(argument, Tensor) and (column := columns.get(get_storage_address(argument))) is not None:
                relocation = relocations[relocation_count]
                relocation[COLUMN] = column
                relocation[BYTE_OFFSET] = argument.data_ptr() - weights[column].data_ptr()
                arguments[argument_index] = RelocatedArgument(relocation)
                relocation_count += 1
        relocated_calls.append(call._replace(arguments=tuple(arguments)))
    return [create_relocation_call(index, addresses, relocations[:relocation_count]), *relocated_calls]


def _reject_graph_break(*_: Any) -> None:
    raise NotRelocatableError


def _differ_only_in_weights(modules: Sequence[nn.Module]) -> bool:
    with torch._C.DisableTorchFunction():  # The recorder would take reading an address for reading values.
        descriptions = [_describe_module(module) for module in modules]
    return descriptions[0] is not None and all(description == descriptions[0] for description in descriptions)


def _describe_module(module: nn.Module) -> list[Any] | None:
    """Return everything but tensor values that decides the module's kernel calls, or None if that is unknown."""
    description: list[Any] = []
    for name, child in module.named_modules(remove_duplicate=False):
        attributes = {key: value for key, value in vars(child).items() if key not in IGNORED_ATTRIBUTES}
        if runs_in_python(child) or not all(map(_is_immutable, attributes.values())):
            return None
        tensor_names = [key for key, tensor in (child._parameters | child._buffers).items() if tensor is not None]
        description.append((name, type(child), attributes, tensor_names))
    tensors = _list_tensors(module)
    if not tensors or len({get_storage_address(tensor) for tensor in tensors}) < len(tensors):
        return None
    return description + [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in IMMUTABLE_TYPES


def _list_tensors(module: nn.Module) -> list[Tensor]:
    named_tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return [tensor.stored if isinstance(tensor, CompactWeight) else tensor for _, tensor in named_tensors]
