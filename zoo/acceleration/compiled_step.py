"""Fuses the operators of a decode step with `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
lazy from torch.fx.experimental.proxy_tensor import make_fx

from zoo.acceleration.recorder import DataDependenceMode, StaleGraphError, handle_graph_breaks

BACKEND = "inductor"
# With this option, Inductor also turns a one-row matrix multiplication into a reduction that it can fuse.
CUDA_OPTIONS: dict[str, Any] = {"coordinate_descent_tuning": True}


class StaticStepMode(DataDependenceMode):
    """Stops a trace that would keep one pass's data-dependent choices."""

    def reject_capture(self) -> None:
        raise StaleGraphError

    def inspect_function(self, function: Any, kwargs: dict[str, Any]) -> None:
        """Do nothing: the tracer itself reads tensors."""


def compile_step(
    run_step: Callable[..., Tensor], inputs: list[Tensor], cache_tensors: list[Tensor]
) -> tuple[Tensor, Callable[[list[Tensor], list[Tensor]], Tensor]]:
    """Run the step once while tracing it. Return its result, and a compiled function of inputs and cache tensors.

    The trace is a flat list of operators, so the parts may use any Python.

    Raises:
        StaleGraphError: If the step has a graph break or depends on tensor values.
    """
    results = []

    def reject_graph_break(*_: Any) -> None:
        raise StaleGraphError

    def run_traced_step(traced_inputs: list[Tensor], _: list[Tensor]) -> Tensor:
        with handle_graph_breaks(reject_graph_break), StaticStepMode():
            results.append(run_step(*traced_inputs))
        return results[0]

    graph_module = make_fx(run_traced_step)(inputs, cache_tensors)
    options = CUDA_OPTIONS if inputs[0].is_cuda else None
    return results[0], torch.compile(graph_module, backend=BACKEND, dynamic=False, options=options)
