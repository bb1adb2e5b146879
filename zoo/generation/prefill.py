"""Eager forward passes over the uncached tokens of sequences of any lengths."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from zoo.acceleration.graph_inputs import copy_to_device, create_host_tensor
from zoo.generation.cache_view import BatchCacheView
from zoo.generation.sequence_input import SequenceInput
from zoo.generation.slot_manager import SlotManager
from zoo.model.context import Context
from zoo.model.transformer import Transformer

MAX_PREFILL_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # The tokens of one forward pass, padding included.


class Prefill:
    """Runs sequences in padded batches. `reserve_capacity` makes room for a number of tokens in each slot."""

    def __init__(self, model: Transformer, slot_manager: SlotManager, reserve_capacity: Callable[[int], int]) -> None:
        self.model = model
        self.slot_manager = slot_manager
        self.device = slot_manager.cache.device
        self._reserve_capacity = reserve_capacity

    def compute_logits(self, sequences: list[SequenceInput], saves_snapshots: bool) -> Tensor:
        """Cache the tokens that each slot lacks, and return what `ModelRunner.compute_logits` does."""
        slot_manager = self.slot_manager
        hidden_states: dict[int, Tensor] = {}
        if slot_manager.supports_kv_cache and saves_snapshots:
            self._save_snapshots(sequences)
        for batch in self._split_into_batches(sequences):
            hidden_states |= self._run_batch(batch)
        rows = [hidden_states[sequence.slot_index] for sequence in sequences if sequence.logit_count]
        if not rows:
            return torch.empty(0, self.model.variant["vocab_size"], device=self.device)
        outputs = torch.cat(rows)
        return (self.model.head(outputs[None])[0] if self.model.head.stepwise else outputs).float()

    def _save_snapshots(self, sequences: list[SequenceInput]) -> None:
        """Save what truncation cannot restore, before drafts and before a prompt's last token, where rows return to."""
        slot_manager = self.slot_manager
        min_length = 0 if slot_manager.is_recurrent else slot_manager.cache.min_ring_size
        if min_length is None:
            return
        long_rows = [
            row
            for row in sequences
            if row.logit_count and len(row.token_ids) > min_length and len(self._get_uncached_ids(row)) > 1
            # The prefix must not be computed on the other side of a length threshold.
            if slot_manager.limit_draft_length(len(row.token_ids) - row.logit_count, row.logit_count) == row.logit_count
        ]
        prefixes = [SequenceInput(row.slot_index, row.token_ids[: -row.logit_count], 0) for row in long_rows]
        for batch in self._split_into_batches(prefixes):
            self._run_batch(batch)
        for row in long_rows:
            slot_manager.save_snapshot(row.slot_index, is_prompt=row.logit_count == 1)

    def _get_uncached_ids(self, sequence: SequenceInput) -> list[int]:
        return sequence.token_ids[len(self.slot_manager.slots[sequence.slot_index].token_ids) :]

    def _split_into_batches(self, sequences: list[SequenceInput]) -> Iterator[list[SequenceInput]]:
        """Group the sequences that have uncached tokens by length, so that padding wastes little work."""
        slot_manager = self.slot_manager
        max_token_count = MAX_PREFILL_BATCH_TOKENS.get(self.device.type, MAX_PREFILL_BATCH_TOKENS["cpu"])
        free_padding = max_token_count // 64  # This much costs less than another forward pass.
        rows = []
        for sequence in sequences:
            slot = slot_manager.slots[sequence.slot_index]
            if length := len(sequence.token_ids) - len(slot.token_ids):
                rows.append((slot.is_encoded, length, len(slot.source_ids), sequence))

        batch: list[SequenceInput] = []
        batch_key = None
        real_token_count = 0
        for is_encoded, length, _, sequence in sorted(rows):
            key = (is_encoded, length if slot_manager.requires_equal_lengths else None)
            padded_token_count = (len(batch) + 1) * length
            token_limit = min(max_token_count, 1.25 * (real_token_count + length) + free_padding)
            if batch and (key != batch_key or padded_token_count > token_limit):
                yield sorted(batch)
                batch = []
                real_token_count = 0
            batch.append(sequence)
            batch_key = key
            real_token_count += length
        if batch:
            yield sorted(batch)

    def _run_batch(self, sequences: list[SequenceInput]) -> dict[int, Tensor]:
        """Run one eager forward pass. Return the hidden states that need logits, by slot index.

        If the head mixes positions, it must see the whole sequence, so the result holds the logits themselves.
        """
        model = self.model
        slot_indices = [sequence.slot_index for sequence in sequences]
        slots = [self.slot_manager.slots[slot_index] for slot_index in slot_indices]
        new_ids = [self._get_uncached_ids(sequence) for sequence in sequences]
        ids, padding_mask = self._pad_rows(new_ids)
        if self.slot_manager.supports_kv_cache:
            cached_lengths = [len(slot.token_ids) for slot in slots]
            token_counts = [len(token_ids) for token_ids in new_ids]
            self._reserve_capacity(max(cached_lengths) + max(token_counts))
            view = BatchCacheView(self.slot_manager.cache, slot_indices, cached_lengths, token_counts)
            ranges = [range(start, start + count) for start, count in zip(cached_lengths, token_counts, strict=True)]
            ctx = Context(self._pad_rows(ranges)[0], real=padding_mask, cache=view, input_ids=ids)
        else:
            ctx = model.context(ids, padding_mask)
        if model.encoder is not None:
            source_ids, source_mask = self._pad_rows([slot.source_ids for slot in slots])
            if not slots[0].is_encoded:
                model.encode(ctx, source_ids, source_mask)
            else:
                ctx.encoded_real = torch.ones_like(source_ids, dtype=torch.bool) if source_mask is None else source_mask

        hidden_states = model.run_decoder(ctx)
        if not model.head.stepwise:
            hidden_states = model.head(hidden_states)

        if ctx.cache is not None:
            for slot, token_ids in zip(slots, new_ids, strict=True):
                slot.token_ids += token_ids
                slot.is_encoded = model.encoder is not None
        return {
            sequence.slot_index: row[len(token_ids) - sequence.logit_count : len(token_ids)]
            for sequence, row, token_ids in zip(sequences, hidden_states, new_ids, strict=True)
        }

    def _pad_rows(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor | None]:
        """Return the rows padded on the right with zeros, and the padding mask, or None if there is no padding."""
        lengths = [len(row) for row in rows]
        max_length = max(lengths)
        padded = create_host_tensor([[*row, *[0] * (max_length - len(row))] for row in rows])
        if min(lengths) == max_length:
            return copy_to_device(padded, self.device), None
        mask = torch.from_numpy(np.arange(max_length) < np.array(lengths)[:, None])
        return copy_to_device(padded, self.device), copy_to_device(mask, self.device)
