"""Replays a whole training step as one CUDA graph. Otherwise, launching kernels takes most of a small model's time."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.acceleration.model_snapshot import ModelSnapshot
from zoo.interfaces.training import Batch
from zoo.training.parallel import get_world_size
from zoo.training.step import DeviceSideStep
from zoo.training.strategies import Strategy
from zoo.training.training_module import TrainingModule

MAX_CAPTURED_GRAPHS = 16
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


@dataclass(frozen=True)
class StepGraph:
    """The graph of a step on batches of one shape, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    statistics: Tensor


def supports_captured_steps(module: TrainingModule) -> bool:
    """Return whether the device, the trainer and every part allow capture. Call it before `module` is attached."""
    if not module.uses_cuda_fast_path or get_world_size() > 1 or not module.trainer.supports_graph_capture:
        return False
    if module.options.checkpoint_activations:  # It reads the random generator's state on the host.
        return False
    snapshot = ModelSnapshot(module.model)
    return not (snapshot.python_modules or snapshot.has_observers or _has_backward_hooks(module))


def _has_backward_hooks(module: TrainingModule) -> bool:
    if any(submodule._backward_hooks or submodule._backward_pre_hooks for submodule in module.modules()):
        return True
    return any(tensor._backward_hooks or tensor._post_accumulate_grad_hooks for tensor in module.parameters())


class CapturedTrainingStep(DeviceSideStep):
    """Runs the first step on each batch shape in Python, captures the second, and replays the graph from then on."""

    prefers_static_shapes = True

    def __init__(self, strategy: Strategy, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__(strategy, optimizers)
        self.can_capture = True
        self.snapshot = ModelSnapshot(strategy.module.model)
        self.stream = torch.cuda.Stream(strategy.device)
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[Hashable, StepGraph] = {}
        self.warmed_up_shapes: set[Hashable] = set()

    def _queue_step(self, batch: Batch) -> Tensor:
        if self.can_capture and not self.snapshot.matches_model(self.strategy.module.model):
            self.can_capture = False  # A logger has added a hook, or changed an attribute.
        shapes = tuple((name, tensor.shape) for name, tensor in _iterate_tensors(batch))
        if not self.can_capture or (shapes not in self.graphs and len(self.graphs) >= MAX_CAPTURED_GRAPHS):
            return super()._queue_step(batch)
        if shapes not in self.warmed_up_shapes:
            self.warmed_up_shapes.add(shapes)
            return self._warm_up(batch)
        if shapes not in self.graphs:
            self.graphs[shapes] = self._capture_graph(batch)

        captured = self.graphs[shapes]
        for (_, target), (_, source) in zip(_iterate_tensors(captured.batch), _iterate_tensors(batch), strict=True):
            target.copy_(source, non_blocking=True)
        captured.graph.replay()
        return captured.statistics

    def _warm_up(self, batch: Batch) -> Tensor:
        """Run a step on the capture stream, and rule out capture if it synchronizes or fills the device's memory."""
        device = self.strategy.device
        self.stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self.stream):
            device_batch = self.strategy.move_to_device(batch)
            if self.options.compile:  # The compiler synchronizes while it tunes kernels.
                self._compile_ahead(device_batch)
            with _record_synchronizations() as synchronizations:
                statistics = self._compute_step(device_batch)
        torch.cuda.current_stream(device).wait_stream(self.stream)

        # Graphs have their own memory pool, beside the memory of the steps and validations that run in Python.
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if synchronizations or (not self.graphs and free_bytes < torch.cuda.memory_reserved(device)):
            self.can_capture = False
        return statistics

    def _compile_ahead(self, batch: Batch) -> None:
        """Compute gradients once and discard them, leaving the buffers and the random generator unchanged."""
        module = self.strategy.module
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with torch.random.fork_rng(devices=[self.strategy.device]):
            self.strategy.compute_gradients(batch, self.device_scalars[0])
        module.zero_grad()
        for buffer, value in buffers:
            buffer.copy_(value)

    def _capture_graph(self, batch: Batch) -> StepGraph:
        graph = torch.cuda.CUDAGraph()
        static_batch = self.strategy.move_to_device(batch)
        # In the default error mode, the thread that prefetches batches could not allocate pinned memory.
        capture = torch.cuda.graph(graph, self.memory_pool, self.stream, capture_error_mode="thread_local")
        self._set_capturable(True)
        with capture:
            statistics = self._compute_step(static_batch)
        self._set_capturable(False)
        return StepGraph(graph, static_batch, statistics)

    def _set_capturable(self, capturable: bool) -> None:
        """A fused optimizer computes the same either way, but checks this flag against whether it is being captured."""
        for group in self.groups:
            group["capturable"] = capturable


def _iterate_tensors(batch: Batch) -> Iterator[tuple[str, Tensor]]:
    yield "targets", batch.targets
    yield from ((name, tensor) for name, tensor in batch.inputs.items() if tensor is not None)
    yield from batch.extras.items()


@contextmanager
def _record_synchronizations() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that, on exit, has an entry for each time that the host waited for the device."""
    synchronizations: list[warnings.WarningMessage] = []
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.filterwarnings("always", SYNCHRONIZATION_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    for warning in caught_warnings:
        if SYNCHRONIZATION_WARNING in str(warning.message):
            synchronizations.append(warning)
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
