"""`zoo.compare`: measures a changed model against its original."""

import math
from dataclasses import dataclass

from torch import Tensor

from zoo.compression.calibration_data import build_validation_batches
from zoo.data.sources import DataSource
from zoo.errors import ZooError
from zoo.evaluation.bench import bench
from zoo.inspection.costs import count_parameters
from zoo.model.chunked_loss import iterate_logit_chunks
from zoo.pretrained.model import Model

MAX_FINITE_LOSS = 700  # `math.exp` overflows a little above this.


@dataclass(frozen=True)
class ComparisonMetrics:
    """One model's size, speed and quality."""

    parameters: int
    """The number of parameters."""

    bytes: int
    """The size of the weights on disk."""

    tokens_per_second: float
    """The decoding speed without speculation."""

    perplexity: float
    """The perplexity on the held-out text."""

    kl: float
    """The KL divergence from the original model, in nats per token."""

    agreement: float
    """The fraction of tokens at which the most likely token is the original model's."""

    tokens: int
    """The number of tokens that were scored."""


@dataclass
class _QualityTotals:
    loss: float = 0.0
    kl: float = 0.0
    agreement_count: int = 0
    token_count: int = 0

    def add_tokens(self, logprobs: Tensor, original_logprobs: Tensor, targets: Tensor) -> None:
        self.loss -= logprobs.gather(-1, targets[:, None]).sum().item()
        self.kl += (original_logprobs.exp() * (original_logprobs - logprobs)).sum().item()
        self.agreement_count += int((logprobs.argmax(-1) == original_logprobs.argmax(-1)).sum())
        self.token_count += len(targets)


def compare(
    original: Model, changed: Model, data: DataSource | None = None, *, val_data: DataSource | None = None
) -> tuple[ComparisonMetrics, ComparisonMetrics]:
    """Return the metrics of `original` and of `changed`.

    They are measured on `val_data`, or else on the held-out split of `data`, or else on text that `original`
    generates.

    Raises:
        ZooError: The two models have different tokenizers.
    """
    if original.tokenizer.fingerprint() != changed.tokenizer.fingerprint():
        raise ZooError("the two models have different tokenizers. Compare their bits per byte with zoo.evaluate.")
    vocab_size = min(original.tokenizer.vocab_size, original.variant["vocab_size"], changed.variant["vocab_size"])
    original_totals = _QualityTotals()
    changed_totals = _QualityTotals()
    with original.evaluation_mode(), changed.evaluation_mode():
        for batch in build_validation_batches(original, data, val_data):
            targets = batch.targets[batch.scored]
            original_states = original.compute_hidden_states(**batch.inputs)[batch.scored]
            changed_states = changed.compute_hidden_states(**batch.inputs)[batch.scored]
            for original_logits, rows in iterate_logit_chunks(original, original_states):
                original_logprobs = original_logits[:, :vocab_size].log_softmax(-1)
                changed_logprobs = changed.head(changed_states[None, rows])[0, :, :vocab_size].float().log_softmax(-1)
                original_totals.add_tokens(original_logprobs, original_logprobs, targets[rows])
                changed_totals.add_tokens(changed_logprobs, original_logprobs, targets[rows])
    return _compute_metrics(original, original_totals), _compute_metrics(changed, changed_totals)


def _compute_metrics(model: Model, totals: _QualityTotals) -> ComparisonMetrics:
    return ComparisonMetrics(
        parameters=count_parameters(model),
        bytes=sum(tensor.nbytes for tensor in model.tensors().values()),
        tokens_per_second=bench(model, prompt_tokens=8, new_tokens=32).tokens_per_second,
        perplexity=math.exp(min(totals.loss / totals.token_count, MAX_FINITE_LOSS)),
        kl=totals.kl / totals.token_count,
        agreement=totals.agreement_count / totals.token_count,
        tokens=totals.token_count,
    )
