"""Prefix comparison of token sequences and strings."""

from collections.abc import Sequence


def compute_common_prefix_length[T](first: Sequence[T], second: Sequence[T]) -> int:
    """Return the number of leading elements that `first` and `second` have in common."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next((index for index in range(length) if first[index] != second[index]), length)
