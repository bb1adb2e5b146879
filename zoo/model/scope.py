"""The part of a `Context` that changes as the layers run: shared tensors, shared keys and values, and open states."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.interfaces.modules import Block, Part, Position
from zoo.model.addresses import get_part_metadata
from zoo.model.attention import KeysAndValues
from zoo.model.cache_protocol import KVHandle, State

NO_BACKWARD_TASK = -1


class KVSource(NamedTuple):
    """The keys and values of one attention call, which a later layer may read through `kv_layer`."""

    window: int | None
    handle: KVHandle | None  # None without a cache
    tensors: KeysAndValues | None  # None if they are only in the cache

    def drop_tensors(self) -> KVSource:
        """Return this source without `tensors`, so that a reader takes them from the cache."""
        return self if self.tensors is None else KVSource(self.window, self.handle, None)


class BlockCall(NamedTuple):
    """What one call of a block could read when it started."""

    block: Block
    shared: dict[str, Tensor]
    kv_sources: dict[int, KVSource]


class ScopeState(NamedTuple):
    """A scope's variables other than tensors. It is valid for any KV cache of the same model."""

    layer_index: int | None
    retains_kv: bool
    kv_sources: tuple[tuple[int, KVSource], ...]
    latest_kv: KVSource | None


class Scope:
    """The variables of a stack, or of one call of a block. A block's scope starts as a copy of its caller's."""

    def __init__(self) -> None:
        self.shared: dict[str, Tensor] = {}
        self.states: dict[Part, State] = {}  # of the invocations in progress
        self.kv_sources: dict[int, KVSource] = {}  # by layer; replaced, never changed in place
        self.kv_source_layers: Container[int] | None = None  # the layers that retain a source; None means all
        self.kv_reads: list[int] = []
        self.stack_bias: tuple[Position | None, Tensor | None] = (None, None)

        # Only a stack's scope uses these two.
        self.block_calls: list[BlockCall] = []
        self.finished_calls: list[BlockCall] | None = None  # set once the stack has returned

        # Only a block's scope uses these.
        self.layer_index: int | None = None
        self.inherited_shared: dict[str, Tensor] = {}
        self.retains_kv = False
        self.latest_kv: KVSource | None = None
        self.is_recomputation = False

    def create_block_scope(self, block: Block) -> Scope:
        """Return the scope of one call of `block`."""
        call = self._find_finished_call(block)
        scope = Scope()
        scope.is_recomputation = call is not None
        if call is None:
            call = BlockCall(block, dict(self.shared), self.kv_sources)
            if torch.is_grad_enabled():
                self.block_calls.append(call)
        scope.inherited_shared = call.shared
        scope.shared = dict(call.shared)
        scope.kv_sources = call.kv_sources
        scope.kv_source_layers = self.kv_source_layers
        scope.kv_reads = self.kv_reads
        scope.stack_bias = self.stack_bias

        metadata = get_part_metadata(block)
        scope.layer_index = self.layer_index if metadata is None else metadata.layer_index
        scope.retains_kv = self.kv_source_layers is None or scope.layer_index in self.kv_source_layers
        return scope

    def merge_block_scope(self, scope: Scope) -> None:
        """Make what a block has shared visible to later blocks."""
        if scope.is_recomputation:
            return
        self.shared = scope.shared
        if scope.latest_kv is not None and scope.layer_index is not None:
            self.kv_sources = {**self.kv_sources, scope.layer_index: scope.latest_kv}
            if scope.layer_index == self.layer_index:  # a block inside a block
                self.latest_kv = scope.latest_kv

    def reset_variables(self) -> None:
        """Return a block's scope to its state at the start of the call."""
        self.shared = dict(self.inherited_shared)
        self.states = {}
        self.latest_kv = None

    def get_state(self) -> ScopeState:
        """Return a copy of the variables of a cached pass, without tensors."""
        kv_sources = tuple((layer, source.drop_tensors()) for layer, source in self.kv_sources.items())
        latest_kv = None if self.latest_kv is None else self.latest_kv.drop_tensors()
        return ScopeState(self.layer_index, self.retains_kv, kv_sources, latest_kv)

    def set_state(self, state: ScopeState) -> None:
        """Restore the variables that `get_state` returned."""
        self.layer_index = state.layer_index
        self.retains_kv = state.retains_kv
        self.kv_sources = dict(state.kv_sources)
        self.latest_kv = state.latest_kv

    def get_kv_source(self, kv_layer: int, window: int | None) -> KVSource:
        """Return the latest keys and values of layer `kv_layer`, for a reader with the sliding window `window`."""
        source = self.kv_sources.get(kv_layer)
        if self.latest_kv is not None and kv_layer == self.layer_index:
            source = self.latest_kv
        if source is None:
            raise ZooError(
                f"layer {self.layer_index} reads kv_layer={kv_layer}, but no such layer has computed keys and values "
                "before it. Name an earlier layer that has its own keys, and include it in keep_layers."
            )
        if source.window is not None and (window is None or window > source.window):
            raise ZooError(
                f"layer {self.layer_index} has window={window} and reads kv_layer={kv_layer}, which keeps only "
                f"window={source.window}. The source's window must be at least as long as the reader's."
            )
        self.kv_reads.append(kv_layer)
        return source

    def _find_finished_call(self, block: Block) -> BlockCall | None:
        """Return the call that is being repeated, if `torch.utils.checkpoint` reruns `block` in the backward pass."""
        if not self.finished_calls or torch._C._current_graph_task_id() == NO_BACKWARD_TASK:
            return None
        calls = [call for call in self.finished_calls if call.block is block]
        if len(calls) > 1 and (self.shared or self.kv_reads):
            raise ZooError(
                "cannot recompute a block that runs more than once in a stack with shared tensors. "
                "Checkpoint block.forward instead of the block, as checkpoint_activations does."
            )
        return calls[0] if calls else None
