"""Detects common problems of a run from its metrics, and describes each with its usual remedy."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median
from typing import Any

from zoo.errors import ZooError
from zoo.model.addresses import parse_layer_address

type Metrics = dict[str, Any]

MAX_NORM_RATIO = 1000  # No healthy run has a larger ratio between the gradient norms of two layers.
MAX_NORM_GROWTH = 100
MIN_NORM = 1e-8
INITIAL_STEP_COUNT = 20
MIN_TREND_STEP_COUNT = 50


class DivergenceError(ZooError):
    """The loss, a gradient or a weight is not finite."""


def compute_layer_norms(gradient_norms: Mapping[str, float]) -> dict[str, float]:
    """Combine gradient norms by address into one norm for each layer, under a key such as "decoder.3"."""
    squared_norms = defaultdict[str, float](float)
    for address, norm in gradient_norms.items():
        if layer_address := parse_layer_address(address):
            stack_name, layer_index, _ = layer_address
            squared_norms[f"{stack_name}.{layer_index}"] += norm * norm
    return {layer: math.sqrt(squared_norm) for layer, squared_norm in squared_norms.items()}


def describe_divergence(step: int, subject: str) -> str:
    """Return the message of a `DivergenceError`, where `subject` is a phrase such as "the loss is"."""
    return f"at step {step} {subject} not finite. Lower lr, lengthen warmup, or use float32."


def find_non_finite_layer(gradient_norms: Mapping[str, float]) -> str:
    """Return the last layer whose gradients are not finite, since backpropagation spreads them from there."""
    layer_norms = compute_layer_norms(gradient_norms)
    return next((layer for layer in reversed(layer_norms) if not math.isfinite(layer_norms[layer])), "the model")


def diagnose_run(history: list[Metrics], clip: float) -> Iterator[tuple[str, str]]:
    """Yield a key and a message for each problem. The last line of `history` must be a validation's."""
    step_lines = [line for line in history if line.get("loss") is not None]
    yield from _diagnose_gradients(history[-1]["gradient_norms"], step_lines, clip)
    # Only the trainer's own metric is comparable with its training loss.
    validation_values = [line["val_metric"] for line in history if line.get("val_metric") is not None]
    if validation_values and len(step_lines) >= MIN_TREND_STEP_COUNT:
        yield from _diagnose_losses([line["loss"] for line in step_lines], validation_values)


def _diagnose_gradients(
    layer_norms: dict[str, float], step_lines: list[Metrics], clip: float
) -> Iterator[tuple[str, str]]:
    if not any(layer_norms.values()):  # Exact zeros come from equal rewards or a zero-initialized head.
        return
    min_layer, min_norm = min(layer_norms.items(), key=lambda item: item[1])
    max_layer, max_norm = max(layer_norms.items(), key=lambda item: item[1])
    initial_norm = median(line["grad_norm"] for line in step_lines[:INITIAL_STEP_COUNT])
    if max_norm > max(MAX_NORM_GROWTH * initial_norm, MAX_NORM_RATIO):
        remedy = "Lower lr, lengthen warmup, or use Pre-LN" + ("." if clip else ", and set clip.")
        yield "exploding", f"Gradients explode: their norm is {max_norm:.3g} in {max_layer}. {remedy}"
    elif min_norm < max(max_norm / MAX_NORM_RATIO, MIN_NORM):
        evidence = f"their norm is {min_norm:.3g} in {min_layer}, and {max_norm:.3g} in {max_layer}"
        yield "vanishing", f"Gradients vanish: {evidence}. Use residuals and norms, or fewer layers."


def _diagnose_losses(losses: list[float], validation_values: list[float]) -> Iterator[tuple[str, str]]:
    quarter_count = len(losses) // 4
    early_loss = fmean(losses[:quarter_count])
    late_loss = fmean(losses[-quarter_count:])
    first_value = validation_values[0]
    last_value = validation_values[-1]
    best_value = min(validation_values)
    if min(early_loss, best_value) <= 0:  # The relative thresholds below assume positive values.
        return
    if late_loss > 0.995 * early_loss and last_value > 0.99 * first_value:
        evidence = f"{early_loss:.3f}, then {late_loss:.3f}"
        yield "flat", f"The loss does not fall: {evidence}. Try a 10 times higher or lower lr."
    elif last_value > 1.03 * best_value and late_loss < last_value:
        evidence = f"the validation metric rose from {best_value:.3f} to {last_value:.3f}"
        yield "overfitting", f"The model overfits: {evidence}. Use more data, dropout, fewer steps, or patience."
