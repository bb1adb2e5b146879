"""Sequence classification from the hidden state of the last token."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class SequenceClassifier(zoo.Trainer):
    """Trains the model and a linear head on rows with a `text` and a `label` from 0 to `n_labels` - 1."""

    example_rows = [{"text": "A fine film.", "label": 1}, {"text": "Dull.", "label": 0}]

    def __init__(self, model: zoo.Model, *, n_labels: int = 2) -> None:
        super().__init__()
        if n_labels < 2:
            raise ValueError(f"n_labels must be at least 2, got {n_labels}.")
        self.context_length = model.variant["context_length"]
        self.head = nn.Linear(model.variant["emb_dim"], n_labels)

    def encode_row(self, row: Mapping[str, Any], tokenizer: zoo.Tokenizer) -> dict[str, Any]:
        label = str(row["label"]).strip()
        if not label.isdecimal() or int(label) >= self.head.out_features:
            raise ValueError(f"label must be an integer below n_labels={self.head.out_features}, got {label!r}.")
        return {"ids": self.encode_text(row["text"], tokenizer), "label": int(label)}

    def encode_text(self, text: str, tokenizer: zoo.Tokenizer) -> list[int]:
        """Return the token ids of `text`, truncated to the context length."""
        token_ids = tokenizer.encode(text)[: self.context_length]
        if not token_ids:
            raise ValueError("text must have at least one token.")
        return token_ids

    def count_loss_terms(self, batch: zoo.Batch) -> int:
        return len(batch.ids)

    def loss(self, model: zoo.Model, hidden: Tensor, batch: zoo.Batch) -> Tensor:
        return F.cross_entropy(self.compute_label_logits(hidden, batch), batch.extras["label"], reduction="sum")

    def compute_validation_metric(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        """Count the misclassified rows, so that the checkpoint with the lowest error rate is kept."""
        logits = self.compute_label_logits(model.compute_hidden_states(**batch.inputs), batch)
        return (logits.argmax(-1) != batch.extras["label"]).sum()

    def compute_label_logits(self, hidden: Tensor, batch: zoo.Batch) -> Tensor:
        """Return `[batch, n_labels]` logits from each row's last token before the padding."""
        last_indices = batch.extras["ids_mask"].sum(1) - 1
        row_indices = torch.arange(len(hidden), device=hidden.device)
        return self.head(hidden[row_indices, last_indices]).float()

    @torch.no_grad()
    def predict_label(self, model: zoo.Model, text: str) -> int:
        """Return the most likely label of `text`."""
        token_ids = torch.tensor([self.encode_text(text, model.tokenizer)], device=model.device)
        return int(self.head(model.compute_hidden_states(token_ids)[0, -1]).argmax())
