"""The KV cache as one forward pass sees it. This is the model's `CacheView`."""

from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.generation.kv_cache import WINDOW_MARGIN_TOKENS, CallKey, KVBuffer, KVCache, StateBuffer
from zoo.model.attention import AttentionOptions, KeysAndValues
from zoo.model.cache_protocol import State, StateFactory

UNUSED_POSITION = 2**30  # the position of a ring buffer's empty columns, which the causal mask hides


class BatchCacheView:
    """Row `i` of the batch has `cached_lengths[i]` tokens in slot `slot_indices[i]`, and adds `token_counts[i]`.

    Shorter rows are padded on the right. For graph capture, `from_slot_mapping` creates a view whose operators read
    slots and lengths only from a tensor.
    """

    def __init__(
        self, cache: KVCache, slot_indices: list[int], cached_lengths: list[int], token_counts: list[int]
    ) -> None:
        width = max(cached_lengths) + max(token_counts)
        cache.reserve_capacity(max(slot_indices) + 1, width)
        rows = [(slot, length, cache.capacity) for slot, length in zip(slot_indices, cached_lengths, strict=True)]
        self._initialize_attributes(cache, torch.tensor(rows, device=cache.device), width, slot_indices, token_counts)

    @classmethod
    def from_slot_mapping(cls, cache: KVCache, slot_mapping: Tensor, width: int) -> Self:
        """Return a view with static shapes, for rows that each add the same number of tokens.

        Args:
            cache: The cache, with enough slots and capacity reserved.
            slot_mapping: Each row's slot, cached length and `cache.capacity`, int64 `[batch, 3]`.
            width: An upper bound of the rows' lengths after the pass, and at most `cache.capacity`.
        """
        view = cls.__new__(cls)
        view._initialize_attributes(cache, slot_mapping, width, slot_indices=None, token_counts=None)
        return view

    def _initialize_attributes(
        self,
        cache: KVCache,
        slot_mapping: Tensor,
        width: int,
        slot_indices: list[int] | None,
        token_counts: list[int] | None,
    ) -> None:
        self.cache = cache
        self.slot_mapping = slot_mapping
        self.width_was_read = False  # whether the shapes of this pass depend on `width`
        self.call_counts: dict[Hashable, int] = {}
        self._width = width
        self._slot_indices = slot_indices
        self._token_counts = token_counts
        self._source_mapping: Tensor | None = None
        self._loaded_states: list[tuple[StateBuffer, State]] = []

    @property
    def width(self) -> int:
        """The number of keys that the plain PyTorch path and `ctx.mask` cover."""
        self.width_was_read = True
        return self._width

    def compute_key_positions(self) -> Tensor:
        """Return the positions of the cached and the new tokens, `[batch, keys]`."""
        return torch.arange(self.width, device=self.cache.device).expand(len(self.slot_mapping), -1)

    def get_kv_handle(
        self, owner: Hashable, k: Tensor, v: Tensor | None, value_dim: int | None, window: int | None
    ) -> CallKey:
        """Return the key of the buffer for `owner`'s next attention call."""
        key = self._create_call_key("self", owner)
        self.cache.allocate_kv_buffer(key, k, v, value_dim, window)
        return key

    def run_attention_backend(
        self,
        handle: CallKey,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        bias: Tensor | None,
    ) -> Tensor | None:
        """Store `k` and `v` and attend in one kernel. Return None if the cache's backend does not support this."""
        buffer = self.cache.self_attention_kv[handle]
        if self._overwrites_needed_columns(buffer, q.shape[2]):
            return None
        return self._run_backend(buffer, q, k, v, self.slot_mapping, options, bias=bias, causal=True)

    def update_kv(self, handle: CallKey, k: Tensor | None, v: Tensor | None, time: int) -> KeysAndValues:
        """Store `k` and `v`, if given, and return the cached and the `time` new keys and values."""
        buffer = self.cache.self_attention_kv[handle]
        new_tensors = [tensor.to(buffer.keys.dtype) for tensor in (k, v) if tensor is not None]
        cached_lengths = self.slot_mapping[:, 1:2]
        new_positions = cached_lengths + torch.arange(time, device=self.cache.device)
        key_positions = None
        if self._overwrites_needed_columns(buffer, time):
            assert buffer.ring_size is not None
            tensors = self._read_then_store(buffer, new_tensors, new_positions)
            key_positions = torch.cat([_compute_ring_positions(cached_lengths, buffer.ring_size), new_positions], dim=1)
        else:
            columns = new_positions if buffer.ring_size is None else new_positions % buffer.ring_size
            for cached, new in zip(buffer.tensors, new_tensors, strict=False):
                cached[self.slot_mapping[:, :1], :, columns] = new.transpose(1, 2)
            tensors = [self._select_slots(cached[:, :, : self.width]) for cached in buffer.tensors]
            if buffer.ring_size is not None and self.width > buffer.ring_size:
                key_positions = _compute_ring_positions(cached_lengths + time, buffer.ring_size)
        keys = tensors[0]
        values = keys[..., : buffer.value_dim] if buffer.values is None else tensors[1]
        return KeysAndValues(keys, values, key_positions)

    def store_cross_attention_kv(self, owner: Hashable, projected: tuple[Tensor, Tensor] | None) -> CallKey:
        """Store the encoder's `projected` keys and values, if given, and return the key of their buffer."""
        key = self._create_call_key("cross", owner)
        if projected is not None:
            buffer = self.cache.allocate_cross_attention_buffer(key, *projected)
            for cached, new in zip(buffer.tensors, projected, strict=True):
                cached[self.slot_mapping[:, 0], :, : new.shape[2]] = new.to(cached.dtype)
        return key

    def run_cross_attention_backend(
        self, handle: CallKey, q: Tensor, source_mask: Tensor, options: AttentionOptions
    ) -> Tensor | None:
        """Attend to the encoder's keys in one kernel. Return None if the cache's backend does not support this."""
        if self._source_mapping is None:
            capacities = self.cache.source_capacity_tensor.expand(len(source_mask))
            self._source_mapping = torch.stack([self.slot_mapping[:, 0], source_mask.sum(1), capacities], dim=1)
        buffer = self.cache.cross_attention_kv[handle]
        return self._run_backend(buffer, q, None, None, self._source_mapping, options, bias=None, causal=False)

    def read_cross_attention_kv(self, handle: CallKey, source_length: int) -> tuple[Tensor, Tensor]:
        """Return the first `source_length` keys and values of the encoder's output."""
        keys, values = self.cache.cross_attention_kv[handle].tensors
        return self._select_slots(keys[:, :, :source_length]), self._select_slots(values[:, :, :source_length])

    def load_state(self, owner: Hashable, create_state: StateFactory) -> State:
        """Return a copy of the state of `owner`'s next invocation, for `store_states` to write back."""
        buffer = self.cache.allocate_state_buffer(self._create_call_key("state", owner), create_state)
        state = {name: tensor.index_select(0, self.slot_mapping[:, 0]) for name, tensor in buffer.tensors.items()}
        self._loaded_states.append((buffer, state))
        return state

    def store_states(self) -> None:
        """Write every state from `load_state` back to its slots, in place."""
        for buffer, state in self._loaded_states:
            if state.keys() != buffer.tensors.keys():
                raise ZooError(
                    f"a part left the names {sorted(state)} in ctx.state, "
                    f"but its new_state declares {sorted(buffer.tensors)}."
                )
            for name, cached in buffer.tensors.items():
                cached.index_copy_(0, self.slot_mapping[:, 0], state[name].to(cached.dtype))
        self._loaded_states.clear()

    def _create_call_key(self, group: str, owner: Hashable) -> CallKey:
        call_index = self.call_counts.get((group, owner), 0)
        self.call_counts[group, owner] = call_index + 1
        return owner, call_index

    def _run_backend(
        self,
        buffer: KVBuffer,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        slot_mapping: Tensor,
        options: AttentionOptions,
        *,
        bias: Tensor | None,
        causal: bool,
    ) -> Tensor | None:
        tensors = (q, k, v, buffer.keys, buffer.values, slot_mapping)
        arguments: dict[str, Any] = {
            "scale": options.scale,
            "window": options.window,
            "softcap": options.softcap,
            "sinks": options.sinks,
            "value_dim": buffer.value_dim,
            "ring_size": buffer.ring_size,
            "bias": bias,
            "causal": causal,
        }
        if not self.cache.backend.supports(*tensors, **arguments):
            return None
        return self.cache.backend.compute(*tensors, **arguments)

    def _overwrites_needed_columns(self, buffer: KVBuffer, time: int) -> bool:
        """Return whether storing `time` tokens in each row of a ring buffer could evict keys that are still needed."""
        if buffer.ring_size is None:
            return False
        if self._token_counts is None:
            assert time <= WINDOW_MARGIN_TOKENS, "a view with static shapes adds at most WINDOW_MARGIN_TOKENS tokens"
            return False
        is_padded = min(self._token_counts) < time
        return self._width > buffer.ring_size and (time > WINDOW_MARGIN_TOKENS or is_padded)

    def _select_slots(self, tensor: Tensor) -> Tensor:
        """Return this batch's rows of `tensor`, without a copy if the slots are known to be consecutive."""
        if self._slot_indices is not None:
            slots = range(self._slot_indices[0], self._slot_indices[0] + len(self._slot_indices))
            if self._slot_indices == list(slots):
                return tensor[slots.start : slots.stop]
        return tensor.index_select(0, self.slot_mapping[:, 0])

    def _read_then_store(self, buffer: KVBuffer, new_tensors: list[Tensor], new_positions: Tensor) -> list[Tensor]:
        """Return a ring buffer's contents followed by the new tokens, and store each row's last tokens in it."""
        assert self._slot_indices is not None and self._token_counts is not None
        ring_size = buffer.keys.shape[2]
        tensors = []
        for cached, new in zip(buffer.tensors, new_tensors, strict=True):
            tensors.append(torch.cat([self._select_slots(cached), new], dim=2))
            for row, (slot_index, token_count) in enumerate(zip(self._slot_indices, self._token_counts, strict=True)):
                stored = slice(max(token_count - ring_size, 0), token_count)
                cached[slot_index].index_copy_(1, new_positions[row, stored] % ring_size, new[row, :, stored])
        return tensors


def _compute_ring_positions(lengths: Tensor, ring_size: int) -> Tensor:
    """Return the position in each column of a ring buffer, `[batch, ring_size]`, for `lengths` `[batch, 1]`."""
    last_positions = lengths - 1
    columns = torch.arange(ring_size, device=lengths.device)
    positions = last_positions - (last_positions - columns) % ring_size
    return torch.where(positions >= 0, positions, UNUSED_POSITION)
