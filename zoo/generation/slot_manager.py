"""Assigns KV cache slots to sequences, with prefix caching and snapshots for rollback."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zoo.generation.kv_cache import WINDOW_MARGIN_TOKENS, KVCache, Snapshot
from zoo.generation.prefix import compute_common_prefix_length
from zoo.interfaces.modules import Part, Position
from zoo.model.transformer import Transformer


class RestorePoint(NamedTuple):
    """A snapshot of a slot that held `length` tokens."""

    length: int
    peak_length: int
    snapshot: Snapshot


@dataclass
class Slot:
    """What one slot of the KV cache holds."""

    token_ids: list[int] = field(default_factory=list)
    source_ids: Sequence[int] = ()  # the encoder's input
    is_encoded: bool = False  # whether the cross-attention keys and values of `source_ids` are cached
    is_active: bool = False  # whether a running sequence owns the slot
    is_stale: bool = False  # whether the model has changed since some of its tokens were computed
    peak_length: int = 0  # the greatest length before a truncation, which bounds what ring buffers still hold
    threshold_count: int = 0  # how many `Position.length_thresholds` the sequence exceeded when it was computed
    prompt_restore_point: RestorePoint | None = None
    draft_restore_point: RestorePoint | None = None


class SlotManager:
    """Owns the KV cache. A freed slot keeps its tokens for the next sequence with the same prefix.

    Full attention can drop any suffix of a sequence. Recurrent state cannot, and a sliding window can drop only
    `WINDOW_MARGIN_TOKENS`. Such a slot goes back to its latest usable snapshot, or to the start.
    """

    def __init__(self, model: Transformer, cache: KVCache | None = None) -> None:
        """`cache` may be one that an earlier manager of `model` used. Its contents are ignored."""
        self.slots: list[Slot] = []
        self.cache = KVCache(model.device) if cache is None else cache
        modules = [*model.embedding.modules(), *model.decoder.modules(), *model.head.modules()]
        parts = [module for module in modules if isinstance(module, Part)]
        self.supports_kv_cache = all(part.stepwise for part in parts)
        # `ctx.state` has no way to skip padding, so rows of different lengths need separate passes.
        self.requires_equal_lengths = any(type(part).new_state is not Part.new_state for part in parts)
        positions = [part for part in parts if isinstance(part, Position)]
        self.length_thresholds = sorted({length for position in positions for length in position.length_thresholds})
        self.max_length: int = model.variant["context_length"]  # the most tokens that a slot may hold
        self.expected_length = self.max_length  # the most tokens that a running sequence can reach

    @property
    def is_recurrent(self) -> bool:
        """Whether the cache holds recurrent state. A convolution's history counts from the first pass on."""
        return self.requires_equal_lengths or bool(self.cache.states)

    @property
    def active_slot_count(self) -> int:
        """The number of slots that running sequences own."""
        return sum(slot.is_active for slot in self.slots)

    def allocate_slot(self, token_ids: list[int], source_ids: Sequence[int] = ()) -> int:
        """Return the index of a slot that holds the longest cached prefix of `token_ids`."""
        prefix_lengths = [
            self._get_reusable_length(slot, token_ids) if slot.source_ids == source_ids and not slot.is_stale else -1
            for slot in self.slots
        ]
        slot_index = self._acquire_slot(prefix_lengths)
        best_length = max(prefix_lengths, default=-1)
        if best_length < 0:
            self.slots[slot_index] = Slot(source_ids=source_ids, is_active=True)
        elif slot_index >= len(prefix_lengths) or prefix_lengths[slot_index] < best_length:
            self._copy_slot(prefix_lengths.index(best_length), slot_index, best_length)
        return slot_index

    def fork_slot(self, parent_index: int) -> int:
        """Return the index of a new copy of the slot `parent_index`."""
        token_ids = self.slots[parent_index].token_ids
        prefix_lengths = [compute_common_prefix_length(slot.token_ids, token_ids) for slot in self.slots]
        slot_index = self._acquire_slot(prefix_lengths)
        self._copy_slot(parent_index, slot_index, len(token_ids))
        return slot_index

    def free_slot(self, slot_index: int) -> None:
        """Release a slot. Its contents stay available for prefix caching."""
        if self.slots[slot_index].is_stale:
            self.slots[slot_index] = Slot()
        self.slots[slot_index].is_active = False

    def invalidate_prefix_cache(self) -> None:
        """Stop reusing cached tokens, because the model has changed. Running sequences keep their own."""
        for slot_index, slot in enumerate(self.slots):
            if slot.is_active:
                slot.is_stale = True
            else:
                self.slots[slot_index] = Slot()

    def count_uncached_tokens(self, slot_index: int, token_ids: list[int]) -> int:
        """Return how many of `token_ids` still need prefill in `slot_index`, or 0 if the model has no KV cache."""
        if not self.supports_kv_cache:
            return 0
        return len(token_ids) - self._get_reusable_length(self.slots[slot_index], token_ids)

    def truncate_cache(self, slot_index: int, token_ids: list[int], sequence_length: int | None = None) -> None:
        """Cut a slot back to a prefix of `token_ids`, which may be shorter than their common prefix.

        Args:
            slot_index: The slot.
            token_ids: The tokens that may stay cached.
            sequence_length: The slot's length after the next pass. If that is on the other side of one of the
                position part's `length_thresholds`, all cached keys are stale and the slot is emptied.
        """
        slot = self.slots[slot_index]
        length = compute_common_prefix_length(slot.token_ids, token_ids)
        if sequence_length is not None:
            threshold_count = bisect_left(self.length_thresholds, sequence_length)
            if threshold_count != slot.threshold_count:
                slot.threshold_count = threshold_count
                length = 0
        if 0 < length == len(slot.token_ids):
            return

        slot.peak_length = max(slot.peak_length, len(slot.token_ids))
        if not self._can_truncate(slot, length):
            length = self._restore_slot(slot_index, self._find_restore_point(slot, length))
        del slot.token_ids[length:]
        if slot.prompt_restore_point and slot.prompt_restore_point.length > length:
            slot.prompt_restore_point = None
        if slot.draft_restore_point and slot.draft_restore_point.length > length:
            slot.draft_restore_point = None

    def save_snapshot(self, slot_index: int, *, is_prompt: bool = False) -> None:
        """Allow a slot to return to its current length. Does nothing if truncation will be enough.

        A slot keeps one snapshot of its prompt, for the next request with that prefix, and one for draft tokens.
        """
        slot = self.slots[slot_index]
        length = len(slot.token_ids)
        ring_size = self.cache.min_ring_size
        # Draft tokens fit in the rings' margin, and a prompt shorter than a ring is cheap to recompute.
        include_rings = is_prompt and ring_size is not None and length >= ring_size
        if length == 0 or not (self.cache.states or include_rings):
            return
        snapshot = self.cache.create_snapshot(slot_index, include_rings=include_rings)
        restore_point = RestorePoint(length, max(slot.peak_length, length), snapshot)
        if is_prompt:
            slot.prompt_restore_point = restore_point
        else:
            slot.draft_restore_point = restore_point

    def limit_draft_length(self, sequence_length: int, draft_length: int) -> int:
        """Return how many of `draft_length` draft tokens can follow a sequence without crossing a length threshold."""
        next_index = bisect_left(self.length_thresholds, sequence_length)
        if next_index == len(self.length_thresholds):
            return draft_length
        return min(draft_length, self.length_thresholds[next_index] - sequence_length)

    def _reserve_slots(self) -> None:
        self.cache.reserve_capacity(len(self.slots), self.cache.capacity)

    def _acquire_slot(self, prefix_lengths: list[int]) -> int:
        """Activate the free slot with the greatest entry in `prefix_lengths`, or a new slot, and return its index."""
        free_indices = [index for index, slot in enumerate(self.slots) if not slot.is_active]
        if not free_indices:
            self.slots.append(Slot(is_active=True))
            return len(self.slots) - 1
        slot_index = max(free_indices, key=prefix_lengths.__getitem__)
        self.slots[slot_index].is_active = True
        return slot_index

    def _copy_slot(self, parent_index: int, slot_index: int, length: int) -> None:
        """Make `slot_index` hold at least the first `length` tokens of `parent_index`."""
        parent = self.slots[parent_index]
        slot = self.slots[slot_index]
        self._reserve_slots()
        peak_length = max(parent.peak_length, len(parent.token_ids))
        if length > 0 and not self._can_truncate(
            parent, length
        ):  # `truncate_cache` will restore the parent's snapshot.
            length = len(parent.token_ids)

        has_same_source = slot.source_ids == parent.source_ids and not parent.is_stale
        start = 0
        if has_same_source and slot.threshold_count == parent.threshold_count:
            start = min(compute_common_prefix_length(slot.token_ids, parent.token_ids), length)
        has_encoding = has_same_source and slot.is_encoded
        self.cache.copy_slot(parent_index, slot_index, start, length, copy_cross_attention=not has_encoding)

        copy = replace(parent, token_ids=parent.token_ids[:length], is_active=True, peak_length=peak_length)
        if copy.prompt_restore_point and copy.prompt_restore_point.length > length:
            copy.prompt_restore_point = None
        self.slots[slot_index] = copy

    def _get_reusable_length(self, slot: Slot, token_ids: list[int]) -> int:
        """Return how many tokens `truncate_cache` would leave in `slot`."""
        length = compute_common_prefix_length(slot.token_ids, token_ids)
        if self._can_truncate(slot, length):
            return length
        restore_point = self._find_restore_point(slot, length)
        return restore_point.length if restore_point else 0

    def _can_truncate(self, slot: Slot, length: int) -> bool:
        """Return whether the slot's contents are valid for its first `length` tokens without a snapshot."""
        if length == 0:
            return False
        if length == len(slot.token_ids):
            return True
        return not self.cache.states and self._rings_hold_window(slot, length)

    def _rings_hold_window(self, slot: Slot, length: int) -> bool:
        """Return whether each ring buffer still holds the window that precedes position `length`."""
        peak_length = max(slot.peak_length, len(slot.token_ids))
        if peak_length - length <= WINDOW_MARGIN_TOKENS:
            return True
        ring_size = self.cache.min_ring_size
        return ring_size is None or peak_length < ring_size

    def _find_restore_point(self, slot: Slot, max_length: int) -> RestorePoint | None:
        usable_points = [
            point
            for point in (slot.prompt_restore_point, slot.draft_restore_point)
            if point and point.length <= max_length
            if point.snapshot.rings or self._rings_hold_window(slot, point.length)
        ]
        return max(usable_points, key=lambda point: point.length, default=None)

    def _restore_slot(self, slot_index: int, restore_point: RestorePoint | None) -> int:
        """Restore a slot to `restore_point`, or to the start if that is None. Return its new length."""
        slot = self.slots[slot_index]
        self._reserve_slots()
        if restore_point is None:
            self.cache.reset_states(slot_index)
            slot.peak_length = 0
            return 0
        self.cache.restore_snapshot(slot_index, restore_point.snapshot)
        if restore_point.snapshot.rings:
            slot.peak_length = restore_point.peak_length
        return restore_point.length
