"""Captures and replays a decode step as CUDA graphs."""

import gc
import warnings
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from zoo.acceleration.graph import CacheTensors, CapturedGraph
from zoo.acceleration.recorder import OperatorRecorder, collect_storages, list_tensors

HOST_DATA_FUNCTIONS = {"tensor", "as_tensor", "new_tensor"}
MEMORY_POOL_BYTES = 2**25  # An estimate of a graph's activations, apart from its inputs and output.


class CUDARecorder(OperatorRecorder):
    """Records a span in a CUDA graph. Before an operation that CUDA cannot capture, it goes back to eager execution."""

    def __init__(self, cache_tensors: CacheTensors, device: torch.device) -> None:
        super().__init__(collect_storages(list(cache_tensors.values())))
        self._device = device
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._span: torch.cuda.CUDAGraph | None = None

    def begin_capture(self) -> None:
        """Start a span on the capture stream."""
        span = torch.cuda.CUDAGraph()
        capture_stream = _get_capture_stream(self._device)
        capture_stream.wait_stream(torch.cuda.current_stream(self._device))
        with ExitStack() as cleanup:
            if gc.isenabled():  # Destroying another graph during a capture would invalidate it.
                gc.disable()
                cleanup.callback(gc.enable)
            cleanup.enter_context(torch.cuda.stream(capture_stream))
            span.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            self._capture_cleanup = cleanup.pop_all()
        self._span = span

    def end_capture(self) -> torch.cuda.CUDAGraph | None:
        """Finish and run the span that is being captured, if there is one, and return it."""
        span = self._span
        if span is None:
            return None
        self._span = None
        # torch warns about an empty span, which two consecutive Python calls leave.
        with self._capture_cleanup, warnings.catch_warnings(action="ignore"):
            span.capture_end()
        span.replay()
        self._last_span = span  # Its memory pool holds the results.
        return span

    def reject_capture(self) -> None:
        super().reject_capture()
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.end_capture()

    def inspect_function(self, function: Any, kwargs: dict[str, Any]) -> None:
        super().inspect_function(function, kwargs)
        if getattr(function, "__name__", "") in HOST_DATA_FUNCTIONS:
            self.reject_capture()

    def run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list_tensors(args)
        target_device = kwargs.get("device") or self._device
        if torch.device(target_device).type != "cuda" or any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            self.reject_capture()
            return operator(*args, **kwargs)
        return super().run_operator(operator, args, kwargs)


class CUDAGraph(CapturedGraph):
    """Launches each span as one CUDA graph. It is valid only for a cache at the addresses that it was captured with.

    Args:
        inputs: They may be on the host.
        cache_tensors: The KV cache and the recurrent state.
        device: The GPU.
        watches_operators: False for a function that is known to be capturable, such as a compiled one.
    """

    recorder: CUDARecorder

    def __init__(
        self, inputs: list[Tensor], cache_tensors: CacheTensors, device: torch.device, watches_operators: bool
    ) -> None:
        super().__init__([tensor.to(device, copy=True) for tensor in inputs])
        self.recorder = CUDARecorder(cache_tensors, device)
        self._watches_operators = watches_operators

    @property
    def nbytes(self) -> int:
        return MEMORY_POOL_BYTES + 2 * sum(tensor.nbytes for tensor in (*self.inputs, self.output))

    def begin_span(self) -> None:
        if self.recorder.is_capturable:
            self.recorder.begin_capture()
        if self._watches_operators:
            self.recorder.start_watching()

    def end_span(self) -> None:
        if self._watches_operators:
            self.recorder.stop_watching()
        if (span := self.recorder.end_capture()) is not None:
            self.steps.append(span.replay)

    def replay_step(self, inputs: list[Tensor], cache_tensors: CacheTensors) -> Tensor:
        pinned_inputs = [tensor.pin_memory() if tensor.is_cpu else tensor for tensor in inputs]
        return super().replay_step(pinned_inputs, cache_tensors)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
