"""Packs the examples of one batch into rows of nearly equal length, so that little padding is computed."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

ATTENTION_PARITY_LENGTH = 2048  # about the row length at which attention costs as much as the linear layers
CANDIDATE_OFFSETS = range(-4, 3)  # row counts to try, around the one at which rows are as long as the longest example


@dataclass(frozen=True)
class PackingLimits:
    """The constraints on the shape of a packed batch."""

    max_row_length: int
    micro_batch_size: int
    """The rows in one forward pass."""
    max_micro_batch_tokens: int
    """The positions in one forward pass without packing. A packed pass has no more, so it fits in the same memory."""
    row_multiple: int = 1
    """The data-parallel size, which must divide the number of rows."""


def pack_examples(lengths: Sequence[int], limits: PackingLimits) -> list[list[int]]:
    """Return the indices of the examples in each row, for the arrangement that takes the least computation."""
    best_rows = [[index] for index in range(len(lengths))]
    best_cost = _estimate_cost(len(lengths), max(lengths))
    base_multiplier = sum(lengths) // max(*lengths, 1) // limits.row_multiple
    for offset in CANDIDATE_OFFSETS:
        rows_per_process = base_multiplier + offset
        row_count = rows_per_process * limits.row_multiple
        if not 0 < row_count < len(lengths):
            continue
        rows, row_length = _balance_rows(lengths, row_count)
        micro_batch_tokens = min(rows_per_process, limits.micro_batch_size) * row_length
        is_within_limits = row_length <= limits.max_row_length and micro_batch_tokens <= limits.max_micro_batch_tokens
        cost = _estimate_cost(row_count, row_length)
        if is_within_limits and cost < best_cost:
            best_rows = rows
            best_cost = cost
    return best_rows


def _balance_rows(lengths: Sequence[int], row_count: int) -> tuple[list[list[int]], int]:
    """Add each example, longest first, to the shortest row. Return the rows and the length of the longest."""
    rows: list[list[int]] = [[] for _ in range(row_count)]
    heap = [(0, row_index) for row_index in range(row_count)]
    for example_index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        row_length, row_index = heap[0]
        rows[row_index].append(example_index)
        heapq.heapreplace(heap, (row_length + lengths[example_index], row_index))
    return rows, max(heap)[0]


def _estimate_cost(row_count: int, row_length: int) -> float:
    return row_count * row_length * (1 + row_length / ATTENTION_PARITY_LENGTH)
