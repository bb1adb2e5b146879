"""Multi-token prediction with parallel heads (Gloeckle et al., 2024)."""

import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class MultiTokenPrediction(zoo.Trainer):
    """Next-token loss, plus `weight` times the mean loss of `extra_tokens` heads that predict later tokens.

    Each extra head is a residual MLP in front of the model's own head. The MLPs belong to the trainer, so the trained
    model is an ordinary language model.
    """

    def __init__(self, model: zoo.Model, *, extra_tokens: int = 1, weight: float = 0.3) -> None:
        super().__init__()
        if extra_tokens < 1:
            raise ValueError(f"extra_tokens must be at least 1, got {extra_tokens}.")
        emb_dim = model.variant["emb_dim"]
        self.weight = weight
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(emb_dim, emb_dim), nn.SiLU(), nn.Linear(emb_dim, emb_dim))
            for _ in range(extra_tokens)
        )

    def project_hidden_states(self, hidden: Tensor, offset: int) -> Tensor:
        """Return the head's input for the token `offset` positions after the next one."""
        return hidden + self.mlps[offset - 1](hidden)

    def loss(self, model: zoo.Model, hidden: Tensor, batch: zoo.Batch) -> Tensor:  # hidden: [batch, time, emb_dim]
        loss = sum_cross_entropy(model, hidden[batch.scored], batch.targets[batch.scored])
        for offset in range(1, len(self.mlps) + 1):
            loss_mask = batch.scored[:, offset:]  # [batch, time - offset]
            if batch.documents is not None:
                loss_mask = loss_mask & (batch.documents[:, offset:] == batch.documents[:, :-offset])
            projected = self.project_hidden_states(hidden[:, :-offset][loss_mask], offset)
            targets = batch.targets[:, offset:][loss_mask]
            loss = loss + self.weight / len(self.mlps) * sum_cross_entropy(model, projected, targets)
        return loss

    def compute_validation_metric(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        return self(model, batch)


def sum_cross_entropy(model: zoo.Model, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of the model's head on `hidden`, `[tokens, emb_dim]`."""

    def compute_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
        return F.cross_entropy(logits, targets[rows], reduction="sum")

    return zoo.sum_over_logits(model, hidden, compute_chunk_loss)
