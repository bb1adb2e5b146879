"""Measures where the predictions of two models diverge, by layer and token."""

from dataclasses import dataclass

import torch

from zoo.errors import ZooError
from zoo.inspection.tracing import Trace, compute_logit_lens
from zoo.pretrained.model import Model

NEGLIGIBLE_DIVERGENCE = 1e-6  # In nats. Float rounding stays below this.


@dataclass(frozen=True)
class LayerDivergence:
    """The KL divergence of the second model's logit lens from the first's, at one pair of layers."""

    layers: tuple[int, int]
    divergences: list[float]  # For each token, in nats.

    @property
    def label(self) -> str:
        return " / ".join(map(str, dict.fromkeys(self.layers)))


def compute_divergences(models: list[Model], traces: list[Trace]) -> list[LayerDivergence]:
    """Return an entry for each layer of the deeper model. Layers are paired by relative depth.

    Raises:
        ZooError: The two models do not give the text the same token ids.
    """
    first, second = traces
    if (first.token_ids, first.source_ids) != (second.token_ids, second.source_ids):
        raise ZooError("compare: the two models tokenize the text differently, so their tokens cannot be aligned.")
    vocab_size = min(first.logits.shape[-1], second.logits.shape[-1])
    layer_counts = [len(trace.residuals) for trace in traces]
    row_count = max(layer_counts)

    rows = []
    for row in range(1, row_count + 1):
        first_layer, second_layer = (max(round(row * count / row_count) - 1, 0) for count in layer_counts)
        first_logprobs = _compute_lens_logprobs(models[0], first, first_layer, vocab_size)
        second_logprobs = _compute_lens_logprobs(models[1], second, second_layer, vocab_size)
        divergences = (first_logprobs.exp() * (first_logprobs - second_logprobs)).sum(-1).clamp(min=0)
        if not divergences.isfinite().all():
            raise ZooError(f"compare: the logits are not finite at layer {first_layer}. Try dtype float32.")
        rows.append(LayerDivergence((first_layer, second_layer), divergences.tolist()))
    return rows


def describe_divergence(rows: list[LayerDivergence], tokens: list[str]) -> str:
    """Return one sentence on where the models first differ, and where their outputs differ most."""
    first_row = next((row for row in rows if max(row.divergences) > NEGLIGIBLE_DIVERGENCE), None)
    if first_row is None:
        return "The two models make the same predictions at every layer and token of this text."
    final_divergences = rows[-1].divergences
    index = final_divergences.index(max(final_divergences))
    return (
        f"The two models first differ at layer {first_row.label}, and their final predictions differ most after "
        f"“{tokens[index].strip() or tokens[index]}” (token {index}), by {final_divergences[index]:.3g} nats."
    )


def _compute_lens_logprobs(model: Model, trace: Trace, layer: int, vocab_size: int) -> torch.Tensor:
    with model.evaluation_mode():
        logits = compute_logit_lens(model, trace.residuals[layer])
    return logits[:, :vocab_size].cpu().double().log_softmax(-1)
