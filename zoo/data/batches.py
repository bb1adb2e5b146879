"""Builds batches from tokens. The batch of a training step depends only on the seed and the step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.data.corpus import Split
from zoo.data.examples import DOCUMENT_START, ENCODER_INPUT, LOSS_MASKED, TOKEN_ID_MASK, Tokens
from zoo.data.packing import PackingLimits, pack_examples
from zoo.interfaces.training import IGNORE_INDEX, Batch


class PackedDataset:
    """Plain text in blocks of `block_size` input tokens, or whole examples.

    Args:
        split: The tokens. An example longer than `block_size` is truncated; `Split.remove_long_rows` prevents that.
        block_size: The maximum number of input tokens in a row.
        packing_limits: If given, several examples may share a row. Otherwise each is padded.
    """

    def __init__(self, split: Split, block_size: int, *, packing_limits: PackingLimits | None = None) -> None:
        self.split = split
        self.block_size = block_size
        self.packing_limits = packing_limits

    def __len__(self) -> int:
        """Return the number of examples, or of full blocks of text."""
        if self.split.examples is not None:
            return len(self.split.examples)
        return max(len(self.split.tokens) - 1, 0) // self.block_size

    @property
    def example_lengths(self) -> NDArray[np.int64] | None:
        """The number of input tokens in each example, or None for plain text."""
        return None if self.split.examples is None else self.split.examples["input_length"]

    def get_training_batch(self, step: int, batch_size: int, seed: int, same_blocks: bool = False) -> Batch:
        """Return the `batch_size` examples or blocks of `step`. Each epoch has every one once.

        Unless `same_blocks` is set, each epoch after the first splits plain text at other offsets.
        """
        sequences = []
        for index, epoch_shift in sample_step_indices(len(self), step, batch_size, seed):
            shift = 0 if same_blocks else int(epoch_shift * self.block_size)
            spare_token_count = len(self.split.tokens) - 1 - (index + 1) * self.block_size
            sequences.append(self.get_sequence(index, min(shift, spare_token_count)))
        return collate_sequences(sequences, self.block_size, self.packing_limits)

    def iterate_batches(self, token_count: int, batch_size: int) -> Iterator[Batch]:
        """Yield evenly spaced, disjoint sequences that have about `token_count` tokens in all.

        If the split has no more than that, every token is included, down to a last block that is not full.
        """
        total_tokens = len(self.split.tokens)
        sequence_count = math.ceil((total_tokens - 1) / self.block_size)
        if self.split.examples is not None:
            total_tokens = int((self.split.examples["end"] - self.split.examples["start"]).sum())
            sequence_count = len(self)
        limits = self.packing_limits and replace(self.packing_limits, row_multiple=1, micro_batch_size=batch_size)
        indices = select_evenly_spaced(sequence_count, token_count / max(total_tokens, 1))
        for batch_indices in batched(indices, batch_size, strict=False):
            sequences = [self.get_sequence(index) for index in batch_indices]
            yield collate_sequences(sequences, self.block_size, limits)

    def get_sequence(self, index: int, text_shift: int = 0) -> Tokens:
        """Return the tokens of an example, or of a block of text that starts `text_shift` tokens late."""
        if self.split.examples is None:
            start = index * self.block_size + text_shift
            return self.split.tokens[start : start + self.block_size + 1]
        example = self.split.examples[index]
        return self.split.tokens[example["start"] : example["end"]]


def sample_step_indices(count: int, step: int, batch_size: int, seed: int) -> Iterator[tuple[int, float]]:
    """Yield the indices below `count` that `step` trains on, each with its epoch's shift, in [0, 1)."""
    for sample_number in range(step * batch_size, (step + 1) * batch_size):
        epoch, index_in_epoch = divmod(sample_number, count)
        order, shift = _shuffle_epoch(count, seed, epoch)
        yield int(order[index_in_epoch]), shift


def select_evenly_spaced(count: int, fraction: float) -> list[int]:
    """Return `fraction` of the indices below `count`, and at least one if there is any."""
    selected_count = min(count, max(round(count * fraction), 1))
    return [count * number // selected_count for number in range(selected_count)]


def collate_sequences(sequences: Sequence[Tokens], block_size: int, limits: PackingLimits | None = None) -> Batch:
    """Return flagged token sequences as a batch, packed within `limits` if those are given."""
    sources = [sequence[sequence & ENCODER_INPUT != 0][:block_size] for sequence in sequences]
    sequences = [sequence[sequence & ENCODER_INPUT == 0][: block_size + 1] for sequence in sequences]
    has_source = any(len(source) for source in sources)
    rows = [[index] for index in range(len(sequences))]
    if limits is not None and not has_source:
        rows = pack_examples([len(sequence) - 1 for sequence in sequences], limits)

    input_rows = []
    target_rows = []
    for example_indices in rows:
        input_segments = [sequences[index][:-1].copy() for index in example_indices]
        for segment in input_segments[1:]:
            segment[:1] |= DOCUMENT_START
        input_rows.append(np.concatenate(input_segments))
        target_rows.append(np.concatenate([sequences[index][1:] for index in example_indices]))
    inputs = _pad_rows(input_rows)
    targets = _pad_rows(target_rows)

    is_ignored = _test_flags(targets, LOSS_MASKED | DOCUMENT_START)
    is_document_start = _test_flags(inputs, DOCUMENT_START)
    documents = is_document_start.cumsum(1) if is_document_start[:, 1:].any() else None
    batch = Batch(_extract_ids(inputs), _extract_ids(targets).masked_fill(is_ignored, IGNORE_INDEX), documents)
    if not has_source:
        return batch
    source = _pad_rows(sources)
    return replace(batch, source=_extract_ids(source), source_mask=_test_flags(source, ENCODER_INPUT))


@lru_cache(maxsize=2)
def _shuffle_epoch(count: int, seed: int, epoch: int) -> tuple[NDArray[np.uint32], float]:
    generator = np.random.default_rng([seed, epoch])
    order = generator.permutation(np.arange(count, dtype=np.uint32))
    return order, generator.random() if epoch else 0.0


def _pad_rows(rows: Sequence[Tokens]) -> Tokens:
    """Padding is identified by its flag and never by its id, so that a real EOS token is still scored."""
    padded_rows = np.full((len(rows), max(1, *map(len, rows))), LOSS_MASKED, np.uint32)
    for padded_row, row in zip(padded_rows, rows, strict=True):
        padded_row[: len(row)] = row
    return padded_rows


def _extract_ids(tokens: Tokens) -> Tensor:
    return torch.from_numpy((tokens & TOKEN_ID_MASK).astype(np.int64))


def _test_flags(tokens: Tokens, flags: np.uint32) -> Tensor:
    return torch.from_numpy(tokens & flags != 0)
