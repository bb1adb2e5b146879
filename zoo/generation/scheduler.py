"""Continuous batching: decides which sequences run in each step, and how much of a prompt is prefilled."""

from collections import deque
from itertools import islice

from zoo.generation.model_runner import ModelRunner
from zoo.generation.prefix import compute_common_prefix_length
from zoo.generation.request import Request
from zoo.generation.sequence_groups import SequenceGroup
from zoo.generation.sequence_input import SequenceInput

PREFILL_CHUNK_TOKENS = 1024
MIXED_BATCH_PREFILL_TOKENS = 128  # The chunk size while other sequences wait for their next token.
MIN_SHARED_PREFIX_TOKENS = 32  # A prompt waits for another's prefill if it can then copy this many tokens.


class Scheduler:
    """Admits waiting sequence groups in arrival order, as long as they fit in `max_slot_count` KV cache slots."""

    def __init__(self, runner: ModelRunner, max_slot_count: int) -> None:
        self._runner = runner
        self._max_slot_count = max_slot_count
        self.waiting: deque[SequenceGroup] = deque()
        self.running: list[SequenceGroup] = []

    @property
    def can_admit(self) -> bool:
        """Whether the first waiting group fits. A group that is wider than the whole batch runs alone."""
        return bool(self.waiting) and self._can_schedule(self.waiting[0], self._count_free_slots())

    def schedule_requests(self) -> None:
        """Move waiting groups to `running`, and allocate their slots."""
        slot_manager = self._runner.slot_manager
        free_slot_count = self._count_free_slots()
        # Each growth copies the cache, so it grows once for all the slots that are about to be used.
        requested_count = sum(group.max_slot_count for group in islice(self.waiting, max(free_slot_count, 0)))
        slot_count = self._max_slot_count - max(free_slot_count - requested_count, 0)
        slot_manager.cache.reserve_capacity(slot_count, 0)
        deferred = []
        while self.waiting and self._can_schedule(self.waiting[0], free_slot_count):
            group = self.waiting.popleft()
            if group.done:
                continue
            free_slot_count -= group.max_slot_count
            request = group.request
            prefilling = [other.request for other in self.running if not other.prefill_complete]
            if any(self._shares_prefix(request, other) for other in prefilling):
                deferred.append(group)
                continue
            window = request.get_context_window(request.prompt_ids)
            group.slot_indices = [slot_manager.allocate_slot(window, request.source_ids)]
            self.running.append(group)
        self.waiting.extendleft(reversed(deferred))
        final_lengths = [len(group.request.prompt_ids) + group.request.max_new_tokens for group in self.running]
        slot_manager.expected_length = max(final_lengths, default=0)

    def chunk_prefill(self, sequence: SequenceInput) -> SequenceInput:
        """Return `sequence`, or its next chunk, without logits, if it has too many uncached tokens for one step."""
        is_mixed_batch = any(group.prefill_complete for group in self.running)
        chunk_size = MIXED_BATCH_PREFILL_TOKENS if is_mixed_batch else PREFILL_CHUNK_TOKENS
        uncached_count = self._runner.slot_manager.count_uncached_tokens(sequence.slot_index, sequence.token_ids)
        if uncached_count <= max(chunk_size, sequence.logit_count):
            return sequence
        return SequenceInput(sequence.slot_index, sequence.token_ids[: chunk_size - uncached_count], logit_count=0)

    def release_finished(self) -> None:
        """Remove the finished groups from `running`, and free their slots."""
        for group in [group for group in self.running if group.done]:
            self.running.remove(group)
            for slot_index in group.slot_indices:
                self._runner.slot_manager.free_slot(slot_index)

    def _count_free_slots(self) -> int:
        return self._max_slot_count - sum(group.max_slot_count for group in self.running)

    def _can_schedule(self, group: SequenceGroup, free_slot_count: int) -> bool:
        return group.max_slot_count <= free_slot_count or not self.running

    def _shares_prefix(self, request: Request, other: Request) -> bool:
        if not self._runner.slot_manager.supports_kv_cache or request.source_ids != other.source_ids:
            return False
        shared_length = compute_common_prefix_length(request.prompt_ids, other.prompt_ids)
        return request is other or shared_length >= MIN_SHARED_PREFIX_TOKENS
