"""Runs decode steps from captured graphs, on a CPU or a GPU.

Capture is piecewise. A module that does not declare `supports_graph_capture`, or that has a hook or a patched method,
runs in Python at every step, and the spans around it are replayed.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zoo.acceleration.compiled_step import compile_step
from zoo.acceleration.cpu_graph import CPUGraph
from zoo.acceleration.cuda_graph import CUDAGraph
from zoo.acceleration.graph import CacheTensors, CapturedGraph
from zoo.acceleration.graph_inputs import DecodeStep, copy_to_device
from zoo.acceleration.linear import weight_override
from zoo.acceleration.model_snapshot import CALL_ATTRIBUTE, POSITION_METHODS, Interceptor, ModelSnapshot
from zoo.acceleration.python_call import capture_function, get_eager_context, graph_break
from zoo.acceleration.recorder import StaleGraphError, graph_break_handler
from zoo.interfaces.modules import Position
from zoo.kernels.cuda_target import is_cuda_fast_path_enabled
from zoo.kernels.target import are_kernels_available, is_tracing_active
from zoo.model.context import Context

# Eager runs of one shape before its capture. On a GPU they compile kernels, which a capture must not do.
CAPTURE_WARMUP_STEPS = {"cpu": 11, "cuda": 1}
GRAPH_MEMORY_BYTES = {"cpu": 2**29, "cuda": 2**31}  # Above this, the least recently used graphs are discarded.
MAX_COUNTED_KEYS = 2**16

_current_step: ContextVar[tuple[GraphRunner, DecodeStep] | None] = ContextVar("current_step", default=None)


class GraphEntry(NamedTuple):
    graph: CapturedGraph | None  # None if the function cannot be captured.
    pass_state: Any = None  # The state in which a module's graph leaves the context.


class GraphRunner:
    """The graphs of one model snapshot. `lock` guards their memory: a thread that finds it held runs eagerly."""

    def __init__(self, snapshot: ModelSnapshot, device: torch.device, dtype: torch.dtype, lock: threading.Lock) -> None:
        self.device = device
        self.entries: dict[tuple[Any, ...], GraphEntry] = {}  # The least recently used comes first.
        self.compiled_steps: dict[tuple[Any, ...], Callable[..., Tensor] | None] = {}
        self.warmup_count = 0  # Runs before and during a capture, which take longer than later runs will.
        self._snapshot = snapshot
        # In half precision, a last-bit difference between eager and replayed steps would grow into another token.
        self._lowers_operators = dtype is torch.float32
        self._lock = lock
        self._run_counts = Counter[Hashable]()
        self._interceptors = self._create_interceptors()

    @property
    def is_available(self) -> bool:
        """Whether graphs can run now. They would bypass global hooks, autocast and torch's modes."""
        if self.device.type == "cuda":
            is_supported = is_cuda_fast_path_enabled()
        else:
            is_supported = self.device.type == "cpu" and are_kernels_available()
        return is_supported and not self._is_overridden()

    def run_step(self, step: DecodeStep, compiles: bool = False) -> Tensor:
        """Return the logits of `step`, from a graph once its shapes have occurred often enough.

        Raises:
            StaleGraphError: If the step stopped part-way, and the caller must repeat it.
        """
        if compiles and not self._snapshot.python_modules and not self._is_overridden():
            logits = self._run_compiled_step(step)
            if logits is not None:
                return logits
        if not (self.is_available and self._lock.acquire(blocking=False)):
            return step.run_model(step.create_eager_context())
        try:
            with _enter_step(self, step), self._intercept_modules():
                logits = self._run_whole_step(step)
                if step.eager_ctx is not None:
                    _store_states(step.eager_ctx)
                return logits
        finally:
            self._lock.release()

    def run_module(self, step: DecodeStep, module: nn.Module, x: Tensor, ctx: Context) -> Tensor:
        """Return `module(x, ctx)` for a capturable module that Python code calls during `step`."""
        run_eagerly = partial(module._call_impl, x, ctx)
        belongs_to_step = step.eager_ctx is not None and ctx.positions is step.eager_ctx.positions
        if not belongs_to_step or torch.is_grad_enabled() or self._is_overridden():
            return run_eagerly()
        pass_state, shared = ctx.get_pass_state()
        if shared:
            return run_eagerly()

        def run_in_graph(graph_ctx: Context, graph_x: Tensor) -> Tensor:
            graph_ctx.set_pass_state(pass_state, {})
            output = module._call_impl(graph_x, graph_ctx)
            _store_states(graph_ctx)
            return output

        key = (module, x.shape, x.dtype, pass_state)
        output, final_state = self._run_cached(step, key, [x], run_in_graph, run_eagerly)
        if final_state is not None:
            ctx.set_pass_state(*final_state)
        return output

    def run_function(self, key: Hashable, function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        """Return `function(*inputs)` on a GPU. The caller promises that `key` and the shapes determine its kernels."""

        def run_eagerly() -> Tensor:
            # A compiled function must see the kind of tensors that the capture passes, or it would compile again.
            with torch.inference_mode(False), torch.no_grad():
                return function(*[copy_to_device(tensor, self.device).clone() for tensor in inputs])

        if self._is_overridden() or not self._lock.acquire(blocking=False):
            return run_eagerly()
        try:
            full_key = (weight_override.get() is not None, key, *[tensor.shape for tensor in inputs])
            entry = self._find_entry(full_key)
            if entry is not None and entry.graph is not None:
                return entry.graph.replay_step(inputs, {})
            if not self._is_warm(full_key):
                return run_eagerly()
            with torch.inference_mode(False), torch.no_grad():
                graph = CUDAGraph(inputs, {}, self.device, watches_operators=False)
            output = capture_function(graph, function)
            self._add_entry(full_key, GraphEntry(graph))
            return output
        finally:
            self._lock.release()

    def discard_draft_graphs(self) -> None:
        """Discard the graphs that read draft weights, which the first element of each key marks."""
        self.entries = {key: entry for key, entry in list(self.entries.items()) if not key[0]}
        self._run_counts.clear()
        self.compiled_steps = {key: step for key, step in list(self.compiled_steps.items()) if not key[0]}

    def _is_overridden(self) -> bool:
        return (
            self._snapshot.has_global_hooks
            or torch.is_autocast_enabled(self.device.type)
            or torch._C._len_torch_function_stack() > 0
            or is_tracing_active()
        )

    def _run_whole_step(self, step: DecodeStep) -> Tensor:
        def run_eagerly() -> Tensor:
            if self.device.type == "cpu":
                return step.run_model(step.get_eager_context())
            inputs = [copy_to_device(tensor, self.device) for tensor in step.inputs]
            return step.run_model(step.create_context(*inputs))  # Warms up the kernels that the graph will hold.

        output, _ = self._run_cached(step, (), [], step.run_model, run_eagerly)
        return output

    def _run_cached(
        self,
        step: DecodeStep,
        key: Hashable,
        inputs: list[Tensor],
        function: Callable[..., Tensor],
        run_eagerly: Callable[[], Tensor],
    ) -> tuple[Tensor, Any]:
        """Return `function(ctx, *inputs)` and the pass state that it leaves, or `run_eagerly()` and None."""
        shape_key = (weight_override.get() is not None, key, step.key)
        width_key = (*shape_key, step.width_key)
        entry = self._find_entry(shape_key) or self._find_entry(width_key)
        if (entry is None and not self._is_warm(width_key)) or (entry is not None and entry.graph is None):
            return run_eagerly(), None
        try:
            if entry is not None and entry.graph is not None:
                return entry.graph.replay_step([*step.inputs, *inputs], step.cache_tensors), entry.pass_state
            graph = self._create_graph([*step.inputs, *inputs], step.cache_tensors)
            ctx = step.create_context(*graph.inputs[: len(step.inputs)])
            module_inputs = graph.inputs[len(step.inputs) :]
            output = capture_function(graph, lambda *_: function(ctx, *module_inputs), is_nested=bool(inputs))
        except StaleGraphError:
            self.entries[shape_key] = GraphEntry(None)
            raise
        pass_state = ctx.get_pass_state()
        shares_tensors = bool(inputs and pass_state[1])  # A module's graph returns only the module's output.
        if shares_tensors or not graph.recorder.is_capturable:
            self.entries[shape_key] = GraphEntry(None)
        else:
            reads_width = ctx.cache.width_was_read  # type: ignore[union-attr]
            self._add_entry(width_key if reads_width else shape_key, GraphEntry(graph, pass_state))
        del self._run_counts[width_key]
        return output, pass_state

    def _run_compiled_step(self, step: DecodeStep) -> Tensor | None:
        """Return the logits from the fused step, or None if the step cannot be compiled."""
        cache_tensors = list(step.cache_tensors.values())
        input_shapes = [tensor.shape for tensor in step.inputs]
        cache_shapes = [tensor.shape for tensor in cache_tensors]
        key = (weight_override.get() is not None, *input_shapes, *cache_shapes, step.width_key)
        if key not in self.compiled_steps:
            self.compiled_steps[key] = None
            with torch.inference_mode(False), torch.no_grad():
                inputs = [tensor.to(self.device, copy=True) for tensor in step.inputs]
                logits, self.compiled_steps[key] = compile_step(
                    lambda *tensors: step.run_model(step.create_context(*tensors)), inputs, cache_tensors
                )
            return logits
        compiled_step = self.compiled_steps[key]
        if compiled_step is None:
            return None
        if self.device.type == "cpu":
            return compiled_step(step.inputs, cache_tensors)
        graph_key = (compiled_step, step.cache_key)
        return self.run_function(graph_key, lambda *inputs: compiled_step(list(inputs), cache_tensors), step.inputs)

    def _create_graph(self, inputs: list[Tensor], cache_tensors: CacheTensors) -> CapturedGraph:
        with torch.inference_mode(False), torch.no_grad():
            if self.device.type == "cuda":
                return CUDAGraph(inputs, cache_tensors, self.device, watches_operators=True)
            return CPUGraph(inputs, cache_tensors, self._lowers_operators)

    def _is_warm(self, key: Hashable) -> bool:
        """Count a run, and return whether enough have come before it to capture a graph."""
        if len(self._run_counts) > MAX_COUNTED_KEYS:
            self._run_counts.clear()
        self._run_counts[key] += 1
        self.warmup_count += 1
        return self._run_counts[key] > CAPTURE_WARMUP_STEPS[self.device.type]

    def _find_entry(self, key: tuple[Any, ...]) -> GraphEntry | None:
        entry = self.entries.pop(key, None)
        if entry is not None:
            self.entries[key] = entry
        return entry

    def _add_entry(self, key: tuple[Any, ...], entry: GraphEntry) -> None:
        sizes = {other_key: other.graph.nbytes for other_key, other in self.entries.items() if other.graph is not None}
        excess_bytes = sum(sizes.values()) - GRAPH_MEMORY_BYTES[self.device.type]
        for other_key, size in sizes.items():
            if excess_bytes <= 0:
                break
            del self.entries[other_key]
            excess_bytes -= size
        self.entries[key] = entry

    def _create_interceptors(self) -> list[tuple[dict[str, Any], str, Interceptor]]:
        """Return the instance attributes that route module calls to the capture: a namespace, a name and a value."""
        interceptors = []
        for module in self._snapshot.python_modules:
            methods = {CALL_ATTRIBUTE: getattr(module, CALL_ATTRIBUTE) or module._call_impl}
            if isinstance(module, Position):
                methods |= {name: getattr(module, name) for name in POSITION_METHODS}
            for name, method in methods.items():
                if getattr(method, "__func__", None) not in (Position.embed, Position.rotate, Position.bias):
                    interceptors.append((vars(module), name, Interceptor(graph_break(method))))
        if self.device.type == "cpu":
            for module in self._snapshot.subgraph_modules:
                interceptors.append((vars(module), CALL_ATTRIBUTE, Interceptor(_call_subgraph_module, module)))
        return interceptors

    @contextmanager
    def _intercept_modules(self) -> Iterator[None]:
        originals = [namespace.get(name) for namespace, name, _ in self._interceptors]
        for namespace, name, interceptor in self._interceptors:
            namespace[name] = interceptor
        try:
            yield
        finally:
            for (namespace, name, interceptor), original in zip(self._interceptors, originals, strict=True):
                if namespace.get(name) is not interceptor:  # A hook has replaced the attribute.
                    continue
                if original is None:
                    del namespace[name]
                else:
                    namespace[name] = original


@contextmanager
def _enter_step(runner: GraphRunner, step: DecodeStep) -> Iterator[None]:
    step_token = _current_step.set((runner, step))
    context_token = get_eager_context.set(step.get_eager_context)
    try:
        yield
    finally:
        get_eager_context.reset(context_token)
        _current_step.reset(step_token)


def _store_states(ctx: Context) -> None:
    assert ctx.cache is not None
    ctx.cache.store_states()


def _call_subgraph_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    current_step = _current_step.get()
    is_usual_call = len(args) == 2 and not kwargs and type(args[0]) is Tensor and isinstance(args[1], Context)
    if current_step is None or graph_break_handler.get() is not None or not is_usual_call:
        return module._call_impl(*args, **kwargs)
    runner, step = current_step
    return runner.run_module(step, module, *args)
