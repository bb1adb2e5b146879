"""Random inputs for the tiny model, and forward passes that also work with an encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.pretrained.model import Model

SOURCE_IDS = [5, 9, 2, 7, 3]
TRAINING_TEXT = "".join(f"{number} and {number} make {2 * number}.\n" for number in range(150))


def sample_token_ids(batch_size: int, length: int) -> Tensor:
    """Return random token ids, `[batch_size, length]`."""
    return torch.randint(1, 200, (batch_size, length))


def compute_logits(model: Model, token_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Return the logits of one forward pass without a KV cache. An encoder receives `SOURCE_IDS` in every row."""
    source = torch.tensor([SOURCE_IDS] * len(token_ids)) if model.encoder else None
    return model(token_ids, attention_mask, source=source, **kwargs)


def compute_training_loss(model: Model, token_ids: Tensor) -> Tensor:
    """Return a cross-entropy loss plus the auxiliary losses that parts add."""
    auxiliary_losses: list[Tensor] = []
    logits = compute_logits(model, token_ids, losses=auxiliary_losses)
    return F.cross_entropy(logits.transpose(1, 2), token_ids.roll(1, dims=1)) + sum(auxiliary_losses)
