"""Piecewise capture: calls that run in Python at every replay, between the spans of a captured graph."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from zoo.acceleration.graph import CapturedGraph
from zoo.acceleration.recorder import StaleGraphError, graph_break_handler, handle_graph_breaks
from zoo.model.context import Context

get_eager_context: ContextVar[Callable[[], Context]] = ContextVar("get_eager_context")
"""Returns the context of the step in progress for Python code, with real lengths instead of static shapes."""

CONTEXT_PLACEHOLDER = object()


def graph_break[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` run in Python at every decode step, although the part that calls it supports graph capture.

    Use it for the data-dependent piece of a part, such as dispatching tokens to experts. The shapes of its results
    must not depend on tensor values, and it must not call `ctx.state`.
    """

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = None if torch.compiler.is_compiling() else graph_break_handler.get()
        return function(*args, **kwargs) if handler is None else handler(function, args, kwargs)

    return call_function


def capture_function(graph: CapturedGraph, function: Callable[..., Tensor], is_nested: bool = False) -> Tensor:
    """Run `function` on the graph's inputs while recording it, and return its result."""
    inference_mode = torch.is_inference_mode_enabled()

    def record_python_call(callee: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph.end_span()
        try:
            call = PythonCall(callee, args, kwargs, is_nested)
            graph_ctx = next((value for value in (*args, *kwargs.values()) if isinstance(value, Context)), None)
            with handle_graph_breaks(None):
                result = call.capture_call(graph_ctx, inference_mode)
            graph.steps.append(call)
            graph.recorder.record_external_write(call.tensors)
            return result
        finally:
            graph.begin_span()

    # The graph's tensors outlive the caller's inference mode.
    with torch.inference_mode(False), torch.no_grad(), handle_graph_breaks(record_python_call):
        graph.begin_span()
        try:
            output = function(*graph.inputs)
        finally:
            graph.end_span()
    if not isinstance(output, Tensor):
        graph.recorder.reject_capture()
        return output
    graph.output = output
    graph.finish_capture()
    return output.clone()


class PythonCall:
    """Calls `function` on copies of the graph's tensors, and copies what it returns or changes back into the graph.

    The copies let a hook keep its arguments, although the next replay overwrites the graph's own tensors. `is_nested`
    says that Python code calls the graph itself, and will go on using the step's context.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_nested: bool
    ) -> None:
        self._function = function
        self._is_nested = is_nested
        leaves, self._argument_spec = _flatten_values((args, kwargs) if kwargs else args)
        self._has_kwargs = bool(kwargs)
        self._arguments = [CONTEXT_PLACEHOLDER if isinstance(leaf, Context) else leaf for leaf in leaves]
        self._pass_state = next((leaf.get_pass_state() for leaf in leaves if isinstance(leaf, Context)), None)
        self._outputs: list[Any] = []
        self._output_structure: Any = None

    @property
    def tensors(self) -> list[Tensor]:
        """The graph's tensors that a call reads, and may write to."""
        shared = self._pass_state[1].values() if self._pass_state else ()
        return [value for value in (*self._arguments, *shared, *self._outputs) if isinstance(value, Tensor)]

    def capture_call(self, graph_ctx: Context | None, inference_mode: bool) -> Any:
        """Make the first call, in the caller's `inference_mode`. Return its result in the graph's own tensors."""
        with torch.inference_mode(inference_mode), torch.no_grad():
            result, shared = self._call_function(graph_ctx)
        leaves, spec = _flatten_values(result)
        self._output_structure = (spec, list(shared))
        self._outputs = [_copy_value(value) for value in (*leaves, *shared.values())]
        if graph_ctx is not None:
            for name, tensor in zip(shared, self._outputs[len(leaves) :], strict=True):
                graph_ctx.set_shared(name, tensor)
        return _unflatten_values(self._outputs[: len(leaves)], spec)

    def __call__(self) -> None:
        result, shared = self._call_function()
        leaves, spec = _flatten_values(result)
        if (spec, list(shared)) != self._output_structure:
            raise StaleGraphError
        for output, value in zip(self._outputs, (*leaves, *shared.values()), strict=True):
            if not isinstance(output, Tensor):
                if isinstance(value, Tensor) or value != output:
                    raise StaleGraphError
            elif isinstance(value, Tensor) and value.shape == output.shape and value.dtype is output.dtype:
                output.copy_(value)
            else:
                raise StaleGraphError

    def _call_function(self, graph_ctx: Context | None = None) -> tuple[Any, dict[str, Tensor]]:
        """Return the function's result and the tensors that it has shared. Advance `graph_ctx` as the call did."""
        if self._pass_state is None:
            return self._call_on_copies(None, []), {}
        ctx = get_eager_context.get()()
        outer_state = ctx.get_pass_state() if self._is_nested else None
        state, graph_shared = self._pass_state
        shared = {name: _copy_value(tensor) for name, tensor in graph_shared.items()}
        ctx.set_pass_state(state, shared)
        result = self._call_on_copies(ctx, list(zip(graph_shared.values(), shared.values(), strict=True)))

        new_shared = {}
        for name in ctx.list_layer_dependencies()[0]:
            if (tensor := ctx.get_shared(name)) is not None and tensor is not shared.get(name):
                new_shared[name] = tensor
        if graph_ctx is not None:
            graph_ctx.set_pass_state(ctx.get_pass_state()[0], graph_shared)
        if outer_state is not None:
            ctx.set_pass_state(*outer_state)
        return result, new_shared

    def _call_on_copies(self, ctx: Context | None, copies: list[tuple[Tensor, Tensor]]) -> Any:
        leaves: list[Any] = []
        for value in self._arguments:
            leaves.append(ctx if value is CONTEXT_PLACEHOLDER else _copy_value(value))
            if isinstance(value, Tensor):
                copies.append((value, leaves[-1]))
        arguments = _unflatten_values(leaves, self._argument_spec)
        args, kwargs = arguments if self._has_kwargs else (arguments, {})
        result = self._function(*args, **kwargs)
        for original, copy in copies:
            if copy._version:  # The function has changed it in place.
                original.copy_(copy)
        return result


def _copy_value(value: Any) -> Any:
    """Return a copy of a tensor that has a version counter, which an inference tensor lacks."""
    if not isinstance(value, Tensor):
        return value
    if not torch.is_inference_mode_enabled():
        return value.clone()
    with torch.inference_mode(False), torch.no_grad():
        return value.clone()


def _flatten_values(value: Any) -> tuple[list[Any], Any]:
    """Like `tree_flatten`, with a much faster path for a tensor and for a flat tuple."""
    if isinstance(value, Tensor):
        return [value], Tensor
    if type(value) is tuple and not any(isinstance(item, tuple | list | dict) for item in value):
        return list(value), len(value)
    return tree_flatten(value)


def _unflatten_values(leaves: list[Any], spec: Any) -> Any:
    if spec is Tensor:
        return leaves[0]
    return tuple(leaves) if isinstance(spec, int) else tree_unflatten(leaves, spec)
