"""Knowledge distillation."""

import hashlib
import tempfile
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import zoo
from zoo.plugin_api import select_loss_positions
from zoo_plugins.options import Count, Fraction, Positive

TEACHER_CHUNK_TOKENS = 256


class Distill(zoo.Trainer):
    """The KL divergence from a teacher's predictions at `temperature`, mixed with a fraction `labels` of cross-entropy.

    `reverse` uses the reverse KL divergence. `hidden` weights the mean squared error between the final hidden states,
    through a learned projection. `top_k` caches that many of the teacher's log-probabilities for each token, so that
    later epochs do not run the teacher.
    """

    def __init__(
        self,
        model: zoo.Model,
        teacher: zoo.Model,
        *,
        temperature: Positive = 1.0,
        labels: Fraction = 0.1,
        reverse: bool = False,
        hidden: Annotated[float, Field(ge=0)] = 0.0,
        top_k: Count | None = None,
    ) -> None:
        super().__init__()
        if hidden and top_k:
            raise ValueError(f"hidden={hidden} runs the teacher at every step, so it cannot be combined with top_k.")
        self.get_teacher = lambda: teacher  # It is not a submodule, so it is never trained, copied or sharded.
        self.temperature = temperature
        self.label_weight = labels
        self.reverse = reverse
        self.hidden_weight = hidden
        self.top_k = top_k
        self.same_blocks = top_k is not None
        self.supports_packing = top_k is None  # The cache is keyed by row.
        self.vocab_size = min(model.variant["vocab_size"], teacher.variant["vocab_size"])  # Padding rows may differ.
        self.projection = nn.Linear(model.variant["emb_dim"], teacher.variant["emb_dim"]) if hidden else None

    def loss(self, model: zoo.Model, hidden: Tensor, batch: zoo.Batch) -> Tensor:
        if self.top_k:
            return self._compute_top_k_loss(model, hidden, batch, self.top_k)

        hidden = select_loss_positions(hidden, batch)
        targets = select_loss_positions(batch.targets, batch)
        is_scored = select_loss_positions(batch.scored, batch)
        teacher_hidden = select_loss_positions(self._compute_teacher_hidden_states(batch), batch)

        def sum_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
            teacher_logprobs = self._compute_teacher_logprobs(teacher_hidden[rows])
            divergences = self._compute_divergences(self._compute_logprobs(logits), teacher_logprobs)
            return self._mix_with_labels((divergences * is_scored[rows]).sum(), logits, targets[rows])

        total = zoo.sum_over_logits(model, hidden, sum_chunk_loss)
        if self.projection is not None:
            normalized_teacher_hidden = F.layer_norm(teacher_hidden.float(), teacher_hidden.shape[-1:])
            squared_errors = (self.projection(hidden) - normalized_teacher_hidden).square().mean(-1)
            total = total + self.hidden_weight * (squared_errors * is_scored).sum()
        return total

    def compute_validation_metric(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        """Return the distillation loss, without the auxiliary losses of the model's parts."""
        return self.loss(model, model.compute_hidden_states(**batch.inputs), batch)

    def _compute_top_k_loss(self, model: zoo.Model, hidden: Tensor, batch: zoo.Batch, top_k: int) -> Tensor:
        targets = batch.targets[batch.scored]
        predictions = [
            self._load_top_k(batch.map_tensors(itemgetter(slice(index, index + 1))), top_k)
            for index in range(len(batch.ids))
        ]
        top_ids = torch.cat([prediction["ids"] for prediction in predictions]).to(hidden.device)
        top_logprobs = torch.cat([prediction["logprobs"] for prediction in predictions]).to(hidden.device)

        def sum_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
            student_logprobs = append_remainder(self._compute_logprobs(logits).gather(-1, top_ids[rows]))
            divergences = self._compute_divergences(student_logprobs, append_remainder(top_logprobs[rows]))
            return self._mix_with_labels(divergences.sum(), logits, targets[rows])

        return zoo.sum_over_logits(model, hidden[batch.scored], sum_chunk_loss)

    def _compute_divergences(self, student_logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:  # -> [tokens]
        if self.reverse:
            return F.kl_div(teacher_logprobs, student_logprobs, reduction="none", log_target=True).sum(-1)
        return F.kl_div(student_logprobs, teacher_logprobs, reduction="none", log_target=True).sum(-1)

    def _mix_with_labels(self, divergence: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        loss = (1 - self.label_weight) * self.temperature**2 * divergence
        if self.label_weight:
            loss = loss + self.label_weight * F.cross_entropy(logits, targets, reduction="sum")
        return loss

    def _compute_logprobs(self, logits: Tensor) -> Tensor:  # [tokens, vocab]
        # Each of these operations would copy the logits or their gradient, even where it changes nothing.
        if logits.shape[-1] != self.vocab_size:
            logits = logits[:, : self.vocab_size]
        if self.temperature != 1:
            logits = logits / self.temperature
        return logits.log_softmax(-1)

    def _compute_teacher_hidden_states(self, batch: zoo.Batch) -> Tensor:
        teacher = self.get_teacher()
        with teacher.evaluation_mode():
            return teacher.compute_hidden_states(**batch.inputs)

    def _compute_teacher_logprobs(self, teacher_hidden: Tensor) -> Tensor:
        teacher = self.get_teacher()
        with teacher.evaluation_mode():
            return self._compute_logprobs(teacher.head(teacher_hidden[None])[0].float())

    @cached_property
    def _cache_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="zoo-teacher-")

    def _load_top_k(self, row: zoo.Batch, top_k: int) -> dict[str, Tensor]:
        """Return the teacher's top "ids" and "logprobs" at the scored positions of `row`, computing them once."""
        path = Path(self._cache_directory.name, compute_row_digest(row))
        if not path.exists():
            teacher_hidden = self._compute_teacher_hidden_states(row)[row.scored]
            chunks = [
                self._compute_teacher_logprobs(chunk).topk(min(top_k, self.vocab_size))
                for chunk in teacher_hidden.split(TEACHER_CHUNK_TOKENS)
            ]
            logprobs = torch.cat([chunk.values for chunk in chunks])
            token_ids = torch.cat([chunk.indices for chunk in chunks])
            save_file({"logprobs": logprobs, "ids": token_ids}, path)
        return load_file(path)


def compute_row_digest(row: zoo.Batch) -> str:
    """Return a digest of a batch of one row. It ignores padding, whose length depends on the other rows."""
    length = int(row.scored[0].cumsum(0).argmax()) + 1
    source_ids = [] if row.source is None else row.source[row.source_mask].tolist()
    content = [row.ids[0, :length].tolist(), row.targets[0, :length].tolist(), source_ids]
    return hashlib.sha1(repr(content).encode()).hexdigest()


def append_remainder(logprobs: Tensor) -> Tensor:
    """Append one log-probability for all the tokens outside the top k together."""
    remainder = 1 - logprobs.exp().sum(-1, keepdim=True)
    return torch.cat([logprobs, remainder.clamp(min=1e-7).log()], -1)
