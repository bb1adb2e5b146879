"""Token positions and attention masks, for rows that may be padded or hold several documents.

`real` is the padding mask and `documents` has each token's document id. Both are `[batch, time]`, or None.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def has_plain_rows(real: Tensor | None, documents: Tensor | None) -> bool:
    """Return whether each row is one document with no padding."""
    return real is None and documents is None


def compute_positions(inputs: Tensor, real: Tensor | None, documents: Tensor | None) -> Tensor:
    """Return each token's index in its document, skipping padding. `inputs` is `[batch, time, ...]`."""
    is_token = torch.ones(inputs.shape[:2], dtype=torch.long, device=inputs.device) if real is None else real.long()
    positions = is_token.cumsum(1) - is_token
    if documents is not None:
        starts_document = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0))
        positions = positions - (positions * starts_document).cummax(1).values
    return positions * is_token


def compute_distances(positions: Tensor, key_positions: Tensor) -> Tensor:
    """Return each query's position minus each key's, `[batch, 1, time, keys]`."""
    return positions[:, None, :, None] - key_positions[:, None, None, :]


def compute_mask_within(positions: Tensor, causal: bool, real: Tensor | None, documents: Tensor | None) -> Tensor:
    """Return the attention mask among the tokens of one pass, `[batch, 1, time, time]`."""
    batch, time = positions.shape
    mask = torch.ones(batch, time, time, dtype=torch.bool, device=positions.device)
    if causal:
        mask = mask.tril()
    if documents is not None:
        mask = mask & (documents[:, :, None] == documents[:, None, :])
    if real is not None:  # Padding attends to itself, which keeps its softmax finite.
        diagonal = torch.eye(time, dtype=torch.bool, device=mask.device)
        mask = mask & (real[:, None, :] | diagonal)
    return mask[:, None]


def compute_ring_mask(positions: Tensor, key_positions: Tensor, window: int, real: Tensor | None) -> Tensor:
    """Return the mask for keys from a ring buffer, which are in no particular order."""
    distances = compute_distances(positions, key_positions)
    mask = (distances >= 0) & (distances < window)
    if real is None:
        return mask
    return mask | ~real[:, None, :, None]  # Padding has position 0, whose key may have been evicted.
