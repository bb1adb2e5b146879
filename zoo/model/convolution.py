"""Causal depthwise convolution over time. `x` is `[batch, time, channels]`, `weight` is `[channels, kernel_size]`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve_with_history(x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the float32 convolution of `x`, and the history for the next call.

    Args:
        x: The new inputs.
        weight: The filters, whose last tap multiplies the current input.
        history: The previous `kernel_size - 1` inputs, `[batch, kernel_size - 1, channels]`.
        real: The padding mask of `x`, whose rows may be padded on the right only.
    """
    inputs = torch.cat([history.to(x.dtype), x], dim=1)
    output = _sum_taps(inputs, weight, positions=None)
    if real is None:
        return output, inputs[:, x.shape[1] :]
    history_indices = real.sum(1, keepdim=True) + torch.arange(history.shape[1], device=x.device)
    return output, _gather_tokens(inputs, history_indices)


def convolve_documents(x: Tensor, weight: Tensor, positions: Tensor | None, real: Tensor | None) -> Tensor:
    """Return the float32 convolution of each document in `x`, which skips padding.

    Args:
        x: The inputs.
        weight: The filters, whose last tap multiplies the current input.
        positions: Each token's index in its document, or None if each row is one document with no padding.
        real: The padding mask of `x`.
    """
    if real is None or positions is None:
        return _sum_taps(F.pad(x, (0, 0, weight.shape[1] - 1, 0)), weight, positions)
    padding_last = torch.argsort((~real).to(torch.uint8), dim=1, stable=True)
    output = convolve_documents(_gather_tokens(x, padding_last), weight, positions.gather(1, padding_last), real=None)
    return _gather_tokens(output, padding_last.argsort(dim=1))


def _sum_taps(inputs: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    """Convolve `inputs`, which start `kernel_size - 1` tokens early. No tap reads before position 0."""
    max_lag = weight.shape[1] - 1
    time = inputs.shape[1] - max_lag
    inputs = inputs.float()
    taps = weight.float().unbind(1)
    output = inputs[:, max_lag:] * taps[max_lag]
    for tap_index in range(max_lag):
        lagged = inputs[:, tap_index : tap_index + time]
        if positions is not None:
            lagged = torch.where(positions[..., None] >= max_lag - tap_index, lagged, 0.0)
        output = output + lagged * taps[tap_index]
    return output


def _gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
    return x.gather(1, indices[..., None].expand(-1, -1, x.shape[2]))
