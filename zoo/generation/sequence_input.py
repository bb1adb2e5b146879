"""What the engine asks of a forward pass for one sequence."""

from typing import NamedTuple


class SequenceInput(NamedTuple):
    """One row of a forward pass."""

    slot_index: int
    """The row's slot in the KV cache."""

    token_ids: list[int]
    """The whole sequence, including the tokens that are already cached."""

    logit_count: int = 1
    """How many of the last tokens need logits."""
