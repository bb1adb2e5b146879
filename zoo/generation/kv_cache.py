"""The KV cache and the recurrent state of all sequences, in tensors whose first axis is the slot."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.hardware import prefer_huge_pages
from zoo.kernels.attention import compute_fused_attention, supports_fused_attention
from zoo.model.cache_protocol import State, StateFactory

# A sliding-window layer keeps this many tokens beyond its window, so that rejected draft tokens can be rolled back.
WINDOW_MARGIN_TOKENS = 64
SOURCE_LENGTH_MULTIPLE = 64  # the capacity of cross-attention buffers is a multiple of this

type CallKey = tuple[Hashable, int]  # an owner, and the index of its request within a forward pass


class AttentionBackend(NamedTuple):
    """A kernel that stores new keys and values and computes causal attention over the cache.

    Both functions take the arguments of `zoo.kernels.attention.compute_fused_attention`, with those after
    `slot_mapping` as keywords. `supports` must not depend on the contents of `slot_mapping`.
    """

    supports: Callable[..., bool]
    compute: Callable[..., Tensor]


@dataclass(eq=False)
class KVBuffer:
    """The keys and values of one attention call: `[slots, kv_heads, capacity, channels]` each.

    With a sliding window it is a ring buffer: its capacity stops growing at `ring_size`, and position `p` is stored in
    column `p % capacity`.
    """

    keys: Tensor
    values: Tensor | None  # None if the values are `keys[..., :value_dim]`
    value_dim: int
    ring_size: int | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """The keys, and the values if they are stored separately."""
        return [self.keys] if self.values is None else [self.keys, self.values]

    def grow_tensors(self, slot_count: int, capacity: int) -> None:
        """Grow to `slot_count` slots of `capacity` tokens, or of `ring_size` tokens if that is less."""
        capacity = min(capacity, self.ring_size or capacity)
        self.keys = _grow_tensor(self.keys, slot_count, capacity)
        if self.values is not None:
            self.values = _grow_tensor(self.values, slot_count, capacity)


@dataclass(eq=False)
class StateBuffer:
    """The recurrent state of one invocation of a part, `[slots, ...]` for each name."""

    tensors: State
    create_state: StateFactory


class Snapshot(NamedTuple):
    """A copy of the data of one slot that truncation cannot recover."""

    states: dict[CallKey, State]
    rings: dict[CallKey, list[Tensor]]


class KVCache:
    """Allocates each buffer when a part first requests it, and then updates it in place."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slot_count = 0
        self.capacity = 0  # tokens per slot
        self.version = 0  # changes whenever a tensor is allocated or moved
        self.backend = CPU_BACKEND
        self.self_attention_kv: dict[CallKey, KVBuffer] = {}
        self.cross_attention_kv: dict[CallKey, KVBuffer] = {}
        self.states: dict[CallKey, StateBuffer] = {}
        self.source_capacity = 0  # encoder tokens per slot
        with torch.inference_mode(False):  # the same number as a tensor, which a captured graph reads at each replay
            self.source_capacity_tensor = torch.zeros(1, dtype=torch.long, device=device)

    def get_tensors(self) -> dict[Hashable, Tensor]:
        """Return every tensor of the cache, under keys that stay the same when it grows."""
        tensors: dict[Hashable, Tensor] = {}
        for group, buffers in (("self", self.self_attention_kv), ("cross", self.cross_attention_kv)):
            for key, buffer in buffers.items():
                tensors |= {(group, key, index): tensor for index, tensor in enumerate(buffer.tensors)}
        if self.cross_attention_kv:
            tensors["source_capacity"] = self.source_capacity_tensor
        for key, state_buffer in self.states.items():
            tensors |= {("state", key, name): tensor for name, tensor in state_buffer.tensors.items()}
        return tensors

    @property
    def min_ring_size(self) -> int | None:
        """The length past which some sliding-window layer overwrites tokens. None if there is no such layer."""
        return min((buffer.ring_size for buffer in self.self_attention_kv.values() if buffer.ring_size), default=None)

    def reserve_capacity(self, slot_count: int, capacity: int) -> None:
        """Grow to at least `slot_count` slots of `capacity` tokens."""
        if slot_count <= self.slot_count and capacity <= self.capacity:
            return
        added_slot_count = max(slot_count - self.slot_count, 0)
        self.slot_count += added_slot_count
        self.capacity = max(capacity, self.capacity)
        self.version += 1
        for buffer in self.self_attention_kv.values():
            buffer.grow_tensors(self.slot_count, self.capacity)
        for buffer in self.cross_attention_kv.values():
            buffer.grow_tensors(self.slot_count, self.source_capacity)
        if added_slot_count:
            for state_buffer in self.states.values():
                self._append_state_slots(state_buffer, added_slot_count)

    def allocate_kv_buffer(
        self, key: CallKey, k: Tensor, v: Tensor | None, value_dim: int | None, window: int | None
    ) -> KVBuffer:
        """Return the self-attention buffer `key`, allocated for tensors like `k` and `v` on first use."""
        if key not in self.self_attention_kv:
            ring_size = None if window is None else window + WINDOW_MARGIN_TOKENS
            buffer = _create_empty_buffer(k, v, value_dim, ring_size)
            buffer.grow_tensors(self.slot_count, self.capacity)
            self.self_attention_kv[key] = buffer
            self.version += 1
        return self.self_attention_kv[key]

    def allocate_cross_attention_buffer(self, key: CallKey, k: Tensor, v: Tensor) -> KVBuffer:
        """Return the cross-attention buffer `key`, allocated or grown to hold `k` and `v`."""
        if key not in self.cross_attention_kv or k.shape[2] > self.source_capacity:
            self.cross_attention_kv.setdefault(key, _create_empty_buffer(k, v, value_dim=None, ring_size=None))
            rounded_length = k.shape[2] + -k.shape[2] % SOURCE_LENGTH_MULTIPLE
            self.source_capacity = max(self.source_capacity, rounded_length)
            self.source_capacity_tensor.fill_(self.source_capacity)
            for buffer in self.cross_attention_kv.values():
                buffer.grow_tensors(self.slot_count, self.source_capacity)
            self.version += 1
        return self.cross_attention_kv[key]

    def allocate_state_buffer(self, key: CallKey, create_state: StateFactory) -> StateBuffer:
        """Return the state buffer `key`, filled by `create_state` on first use."""
        if key not in self.states:
            state_buffer = StateBuffer({}, create_state)
            self._append_state_slots(state_buffer, self.slot_count)
            self.states[key] = state_buffer
            self.version += 1
        return self.states[key]

    def copy_slot(self, source: int, target: int, start: int, stop: int, *, copy_cross_attention: bool) -> None:
        """Copy the tokens from `start` to `stop`, the ring buffers and the recurrent state between two slots."""
        for buffer in self.self_attention_kv.values():
            is_full_ring = buffer.ring_size == buffer.keys.shape[2]
            columns = slice(None) if is_full_ring else slice(start, stop)
            for tensor in buffer.tensors:
                tensor[target, :, columns] = tensor[source, :, columns]
        slot_tensors = [tensor for buffer in self.states.values() for tensor in buffer.tensors.values()]
        if copy_cross_attention:
            slot_tensors += [tensor for buffer in self.cross_attention_kv.values() for tensor in buffer.tensors]
        for tensor in slot_tensors:
            tensor[target] = tensor[source]

    def create_snapshot(self, slot_index: int, *, include_rings: bool) -> Snapshot:
        """Copy a slot's recurrent state and, with `include_rings`, its sliding-window buffers."""
        states = {
            key: {name: tensor[slot_index].clone() for name, tensor in buffer.tensors.items()}
            for key, buffer in self.states.items()
        }
        rings = {
            key: [tensor[slot_index].clone() for tensor in buffer.tensors]
            for key, buffer in self.self_attention_kv.items()
            if include_rings and buffer.ring_size
        }
        return Snapshot(states, rings)

    def restore_snapshot(self, slot_index: int, snapshot: Snapshot) -> None:
        """Write `snapshot` into a slot."""
        for key, state in snapshot.states.items():
            for name, saved in state.items():
                self.states[key].tensors[name][slot_index] = saved
        for key, saved_tensors in snapshot.rings.items():
            for tensor, saved in zip(self.self_attention_kv[key].tensors, saved_tensors, strict=True):
                tensor[slot_index, :, : saved.shape[1]] = saved

    @torch.no_grad()
    def reset_states(self, slot_index: int) -> None:
        """Set a slot's recurrent state to its value before the first token."""
        for buffer in self.states.values():
            for name, initial in buffer.create_state(1).items():
                buffer.tensors[name][slot_index] = initial[0]

    def _append_state_slots(self, buffer: StateBuffer, slot_count: int) -> None:
        with torch.inference_mode(False), torch.no_grad():  # The cache outlives the caller's inference mode.
            for name, initial in buffer.create_state(slot_count).items():
                initial = initial.to(self.device)
                buffer.tensors[name] = torch.cat([buffer.tensors.get(name, initial[:0]), initial])


def _create_empty_buffer(k: Tensor, v: Tensor | None, value_dim: int | None, ring_size: int | None) -> KVBuffer:
    if v is None:
        assert value_dim is not None
        return KVBuffer(k[:0, :, :0], None, value_dim, ring_size)
    return KVBuffer(k[:0, :, :0], v[:0, :, :0], v.shape[3], ring_size)


def _grow_tensor(tensor: Tensor, slot_count: int, capacity: int) -> Tensor:
    old_slot_count, head_count, old_capacity, channel_count = tensor.shape
    if (old_slot_count, old_capacity) == (slot_count, capacity):
        return tensor
    with torch.inference_mode(False), torch.no_grad():  # The cache outlives the caller's inference mode.
        grown = torch.empty(slot_count, head_count, capacity, channel_count, dtype=tensor.dtype, device=tensor.device)
        prefer_huge_pages(grown)
        grown.zero_()  # A NaN in a masked column would still corrupt the weighted sum.
        grown[:old_slot_count, :, :old_capacity] = tensor
    return grown


def _supports_cpu_kernel(q: Tensor, k: Tensor | None, v: Tensor | None, keys: Tensor, *_: Any, **__: Any) -> bool:
    fits_cache = keys.dtype is q.dtype and keys.shape[3] == q.shape[3] and q.shape[1] % keys.shape[1] == 0
    return fits_cache and supports_fused_attention(q, k, v)


CPU_BACKEND = AttentionBackend(_supports_cpu_kernel, compute_fused_attention)
