"""The base classes of the kinds that train and evaluate a model, and the batch that they receive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo.interfaces.aliases import Data, Model
from zoo.interfaces.tokenizer import Tokenizer

IGNORE_INDEX = -100

type EncodedRow = Mapping[str, Tensor | Sequence[int] | Sequence[float] | int | float]


@dataclass(frozen=True)
class Batch:
    """The tensors of one micro-batch. Rows are padded on the right, so `ids` needs no attention mask."""

    ids: Tensor
    """The decoder's input token ids, `[batch, time]`."""

    targets: Tensor
    """The token id to predict at each position, already shifted, or -100 where there is no loss. `[batch, time]`."""

    documents: Tensor | None = None
    """The document id of each position, `[batch, time]`, or None if no row holds more than one document."""

    source: Tensor | None = None
    """The encoder's input token ids, `[batch, source_time]`, or None for a decoder-only model."""

    source_mask: Tensor | None = None
    """The attention mask of `source`: False at padding."""

    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """The values of `Trainer.encode_row`, stacked along a new batch dimension and padded on the right with zeros.

    Each key `name` comes with a boolean `name_mask` that is False at padding: `[batch, length]` for a sequence, and
    `[batch]` for a scalar.
    """

    @property
    def scored(self) -> Tensor:
        """The loss mask, `[batch, time]`: True where `targets` holds a token id."""
        return self.targets != IGNORE_INDEX

    @property
    def inputs(self) -> dict[str, Any]:
        """The keyword arguments for `model(...)` and `model.compute_hidden_states(...)`."""
        return {"ids": self.ids, "documents": self.documents, "source": self.source, "source_mask": self.source_mask}

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch in which `change` has been applied to every tensor, including those in `extras`."""
        inputs = {name: change(tensor) for name, tensor in self.inputs.items() if tensor is not None}
        extras = {name: change(tensor) for name, tensor in self.extras.items()}
        return Batch(targets=change(self.targets), extras=extras, **inputs)


class Trainer(nn.Module):
    """A training objective: it computes the summed loss of a batch.

    The training loop divides that sum by `count_loss_terms` of the whole step, so the gradients do not depend on how
    the step is split into micro-batches or over processes. Most trainers define only `loss`. One that runs the model
    in its own way overrides `forward`, and cannot use pipeline parallelism.

    The constructor may ask for `model`, `steps` and `lora`. The trainer's own parameters are trained, and saved with
    the model.
    """

    same_blocks = False
    """Whether every epoch must split plain text at the same offsets, which a cache keyed by block requires."""

    uses_dropout = True
    """Whether dropout is applied during training. False acts like the option `dropout=False`."""

    supports_packing = False
    """Whether several examples may share a row, separated by `batch.documents`.

    True promises that the loss does not treat a row as one example.
    """

    supports_graph_capture = False
    """Whether a training step may be compiled and replayed as a CUDA graph.

    True promises that `forward` and `loss` never read a tensor's value on the host, create no tensor whose shape
    depends on values, and neither read nor change mutable Python state. A subclass must declare it again.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.supports_graph_capture = vars(cls).get("supports_graph_capture", False)

    def forward(self, model: Model, batch: Batch) -> Tensor:
        """Return the summed loss of `batch`, including the auxiliary losses that parts add with `ctx.add_loss`."""
        auxiliary_losses: list[Tensor] = []
        hidden = model.compute_hidden_states(**batch.inputs, losses=auxiliary_losses)
        loss = self.loss(model, hidden, batch)
        if auxiliary_losses:
            loss = loss + sum(auxiliary_losses) * self.count_loss_terms(batch)
        return loss

    def loss(self, model: Model, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the summed loss, given the head's input `hidden`, `[batch, time, emb_dim]`.

        `zoo.sum_over_logits` computes a loss of the logits without holding them all in memory.
        """
        raise NotImplementedError

    def encode_row(self, row: Mapping[str, Any], tokenizer: Tokenizer) -> EncodedRow:
        """Return the numbers, lists of numbers or tensors for one row of the dataset. Optional.

        A trainer that defines this accepts any columns, and its rows are never packed. The values arrive in
        `batch.extras`. If one is named "ids", it is also the row's text: `batch.ids` holds all of its tokens, and
        `batch.targets` holds the next token at each position but the last.

        Raises:
            ValueError: If the row is invalid. The message is reported with the row's location.
        """
        raise NotImplementedError

    def count_loss_terms(self, batch: Batch) -> Tensor | int:
        """Return the number of terms in the summed loss of `batch`: by default, the number of scored tokens.

        A trainer with one loss term for each row, such as a classifier, returns `len(batch.ids)`.
        """
        return batch.scored.sum()

    def compute_validation_metric(self, model: Model, batch: Batch) -> Tensor | float:
        """Return the validation metric of `batch`, summed over its loss terms. Lower is better. Optional.

        It runs in evaluation mode without gradients. The training loop divides the total by `count_loss_terms`, logs
        it as `val_metric`, and keeps the checkpoint with the lowest value. If a trainer does not define it, the last
        step is kept and the `patience` option is an error.
        """
        raise NotImplementedError

    def overrides_method(self, name: str) -> bool:
        """Return whether this trainer's class overrides the method `name`, such as "encode_row"."""
        return getattr(type(self), name) is not getattr(Trainer, name)


class Optimizer:
    """A factory of torch optimizers. Its constructor may ask for `lr`, `betas`, `weight_decay` and `model`.

    The schedule scales the `lr` of each parameter group. Optimizer state must consist of tensors, so that a
    checkpoint can store it.
    """

    def __call__(self, parameters: Mapping[str, nn.Parameter]) -> list[torch.optim.Optimizer]:
        """Return optimizers that together update `parameters`, the trainable parameters by address."""
        raise NotImplementedError


class Schedule:
    """A learning-rate schedule. Its constructor may ask for `steps` and `warmup`."""

    def __call__(self, step: int) -> float:
        """Return the multiplier of the peak learning rate at `step`, which counts from 0."""
        raise NotImplementedError


class Logger:
    """A destination for training metrics. Its constructor may ask for `folder`, the run's output directory."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record one line of `metrics.jsonl`. Every line has "step". Values may be numbers, strings or dicts."""
        raise NotImplementedError

    def close(self) -> None:
        """Release resources. It is called once, when the run ends or fails."""


class Task:
    """An evaluation. It leaves the model unchanged, and returns the same metrics each time."""

    example_rows: list[dict[str, Any]] = [{"text": "One two three. Four five six."}]
    """The dataset on which `zoo check` runs the task."""

    def run(self, model: Model, data: Data) -> dict[str, Any]:
        """Return the metrics by name, with a short description of how they were measured under "method"."""
        raise NotImplementedError
