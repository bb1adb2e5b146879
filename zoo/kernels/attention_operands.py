"""The arguments that the decode and prefill attention kernels share, and the store of new keys and values."""

from typing import NamedTuple

import torch

from zoo.kernels.builder import F32, I64, Pointer, Value
from zoo.kernels.vector_math import STORAGE_TYPES

SLOT, CACHED_LENGTH, CAPACITY, SLOT_MAPPING_WIDTH = range(4)  # The columns of `slot_mapping`.
ARGUMENT_COUNT = 27


class AttentionConstants(NamedTuple):
    """The properties that a kernel is specialized for."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    value_stride: int  # Channels of the tensor that holds the values. It is `key_dim` if they are part of the keys.
    scale: float
    softcap: float | None
    stores_keys: bool
    stores_values: bool
    has_sinks: bool
    has_bias: bool
    causal: bool


class StridedTensor(NamedTuple):
    """A tensor `[batch, heads, time, channels]` with contiguous channels."""

    pointer: Pointer
    row_stride: Value
    head_stride: Value
    step_stride: Value

    def locate_vector(self, row: Value, head: Value, step: Value) -> Pointer:
        return self.pointer + (row * self.row_stride + head * self.head_stride + step * self.step_stride)


class AttentionOperands:
    """The run-time arguments of a kernel, in the order in which `compute_fused_attention` passes them."""

    def __init__(self, arguments: tuple[Value, ...], constants: AttentionConstants) -> None:
        key_cache, value_cache, slot_mapping, output, sinks = arguments[:5]
        self.batch_size, self.head_count, self.kv_head_count, self.time, window, ring_size = arguments[5:11]
        storage_type = STORAGE_TYPES[constants.dtype]
        self.q, self.k, self.v, self.bias = (
            StridedTensor(Pointer(arguments[start], element_type), *arguments[start + 1 : start + 4])
            for start, element_type in zip(range(11, ARGUMENT_COUNT, 4), [storage_type] * 3 + [F32], strict=True)
        )
        self.constants = constants
        self.sinks = Pointer(sinks, F32)
        self._key_cache = Pointer(key_cache, storage_type)
        self._value_cache = Pointer(value_cache, storage_type)
        self._slot_mapping = Pointer(slot_mapping, I64)
        self._output = Pointer(output, F32)
        self.capacity = self._slot_mapping[CAPACITY].clamp_max(ring_size)
        self.window = window.clamp_max(self.capacity)
        self.group_size = self.head_count // self.kv_head_count  # The query heads that share a key head.

    def get_cached_length(self, row: Value) -> Value:
        return self._slot_mapping[row * SLOT_MAPPING_WIDTH + CACHED_LENGTH]

    def get_end_position(self, row: Value, step: Value) -> Value:
        """Return the position after the last token that the queries of `step` attend to."""
        cached_length = self.get_cached_length(row)
        return cached_length + step + 1 if self.constants.causal else cached_length

    def locate_cache(self, row: Value, kv_head: Value) -> tuple[Pointer, Pointer]:
        """Return the keys and the values of one head of a row's slot."""
        offset = (self._slot_mapping[row * SLOT_MAPPING_WIDTH + SLOT] * self.kv_head_count + kv_head) * self.capacity
        return (
            self._key_cache + offset * self.constants.key_dim,
            self._value_cache + offset * self.constants.value_stride,
        )

    def locate_output(self, row: Value, head: Value, step: Value) -> Pointer:
        return self._output + ((row * self.time + step) * self.head_count + head) * self.constants.value_dim

    def store_token(self, row: Value, kv_head: Value, step: Value) -> None:
        """Copy one new key and value to the cache."""
        constants = self.constants
        keys, values = self.locate_cache(row, kv_head)
        index = (self.get_cached_length(row) + step) % self.capacity
        if constants.stores_keys:
            new_key = self.k.locate_vector(row, kv_head, step)
            keys[index * constants.key_dim] = new_key.load_vector(0, constants.key_dim)
        if constants.stores_values:
            new_value = self.v.locate_vector(row, kv_head, step)
            values[index * constants.value_stride] = new_value.load_vector(0, constants.value_stride)
