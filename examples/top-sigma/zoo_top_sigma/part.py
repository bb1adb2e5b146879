"""Top-nσ sampling (Tang et al., 2024)."""

import torch
from torch import Tensor

import zoo


class TopSigma(zoo.Processor):
    """Keeps the tokens whose logits are within `top_sigma` standard deviations of the maximum, at any temperature."""

    order = 55  # It runs after temperature, among the other truncation processors.
    samples = True

    def __init__(self, *, top_sigma: float = 1.0) -> None:
        if top_sigma < 0:
            raise ValueError(f"top_sigma must not be negative, got {top_sigma}.")
        self.top_sigma = top_sigma

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:  # [batch, vocab]
        allowed_logits = logits.where(logits.isfinite(), torch.nan)  # The statistics exclude banned tokens.
        deviations = allowed_logits - allowed_logits.nanmean(-1, keepdim=True)
        standard_deviation = deviations.square().nanmean(-1, keepdim=True).sqrt()
        threshold = logits.amax(-1, keepdim=True) - self.top_sigma * standard_deviation
        return logits.masked_fill(logits < threshold, -torch.inf)
