"""Next-token loss on batches, and sample text for monitoring a run."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.interfaces.training import IGNORE_INDEX, Batch
from zoo.model.chunked_loss import sum_over_logits
from zoo.pretrained.model import Model

SAMPLE_PROMPT_TOKENS = 8
SAMPLE_OPTIONS = {"temperature": 0.8, "max_new_tokens": 48, "draft": False}


def compute_total_loss(model: Model, batches: Iterable[Batch]) -> tuple[float, int]:
    """Return the cross-entropy summed over the scored tokens of `batches`, and the number of those tokens."""
    total_loss = 0.0
    token_count = 0
    with model.evaluation_mode():
        for batch in batches:
            total_loss += compute_next_token_loss(
                model, batch.map_tensors(lambda tensor: tensor.to(model.device))
            ).item()
            token_count += int(batch.scored.sum())
    return total_loss, token_count


def compute_next_token_loss(model: Model, batch: Batch) -> Tensor:
    """Run `model` on `batch`, and return the cross-entropy summed over the scored tokens."""
    return compute_cross_entropy(model, model.compute_hidden_states(**batch.inputs), batch)


def compute_cross_entropy(model: Model, hidden: Tensor, batch: Batch, z_loss: float = 0.0) -> Tensor:
    """Return the cross-entropy summed over the scored tokens, given the head's input `hidden`.

    `z_loss` is the weight of an added penalty: the squared logarithm of each token's softmax denominator.
    """
    targets = select_loss_positions(batch.targets, batch)

    def sum_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
        loss = F.cross_entropy(logits, targets[rows], reduction="sum")
        if z_loss:
            is_scored = targets[rows] != IGNORE_INDEX
            loss = loss + z_loss * (logits.logsumexp(-1).square() * is_scored).sum()
        return loss

    return sum_over_logits(model, select_loss_positions(hidden, batch), sum_chunk_loss)


def select_loss_positions(values: Tensor, batch: Batch) -> Tensor:
    """Flatten `values` from `[batch, time, ...]` to `[tokens, ...]`, omitting unscored positions where that is free.

    Omitting them makes the shape depend on the data, which would synchronize an accelerator with the host and
    recompile a compiled loss. In those cases all positions are returned, so the caller must mask its loss.
    """
    if requires_static_shapes(values):
        return values.flatten(0, 1)
    return values[batch.scored]


def requires_static_shapes(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` must avoid shapes that depend on values."""
    return not tensor.is_cpu or torch.compiler.is_compiling()


def generate_sample_text(model: Model, batch: Batch, seed: int) -> str:
    """Return the prompt of the first row of `batch`, followed by the model's sampled continuation."""
    prompt_ids = _get_sample_prompt(batch)
    cleared_defaults = dict.fromkeys(model.variant.generation.keys() - {"stop_tokens"})
    options: dict[str, Any] = cleared_defaults | SAMPLE_OPTIONS | {"seed": seed}
    completion = model.generate(prompt_ids, **options)
    separator = "" if batch.source is None else " → "
    return model.tokenizer.decode(prompt_ids) + separator + completion.text


def _get_sample_prompt(batch: Batch) -> list[int]:
    """Return the first row's source, or its unscored prefix, or the first tokens of a row that is scored in full."""
    if batch.source is not None and batch.source_mask is not None:
        return batch.source[0, batch.source_mask[0]].tolist()
    first_scored_index = int(batch.scored[0].int().argmax())
    if first_scored_index > 0:
        return batch.ids[0, : first_scored_index + 1].tolist()
    prompt_length = max(min(SAMPLE_PROMPT_TOKENS, batch.ids.shape[1] // 2), 1)
    return batch.ids[0, :prompt_length].tolist()
