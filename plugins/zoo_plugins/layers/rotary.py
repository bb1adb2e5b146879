"""Rotary position embeddings (RoPE), and the scalings of their frequencies that do not depend on the length."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

import torch
from pydantic import ConfigDict, Field, with_config
from torch import Tensor

import zoo
from zoo_plugins.options import Count, NonNegative, Positive

Base = Annotated[float, Field(gt=1, allow_inf_nan=False)]
RotatedFraction = Annotated[float, Field(gt=0, le=1)]
PairLayout = Literal["halves", "interleaved", "halves_reversed"]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Scaling:
    """Divides frequencies by `factor`: all of them ("linear"), or only the low ones (the other methods).

    Attributes:
        method: "yarn_continuous" is YaRN whose ramp is not rounded to whole channel pairs (gpt-oss).
        trained_length: The context length before the extension.
        slow_turns: A pair that completes fewer rotations than this within `trained_length` is scaled fully.
        fast_turns: A pair that completes more rotations than this is not scaled.
        amplitude: The factor on the rotated queries and keys.
    """

    method: Literal["linear", "llama3", "yarn", "yarn_continuous"]
    factor: Positive
    trained_length: Count = 8192
    slow_turns: Positive = 1.0
    fast_turns: Positive = 4.0
    amplitude: Positive = 1.0

    def scale_frequencies(self, frequencies: Tensor, base: float) -> Tensor:
        """Return `frequencies`, one for each channel pair, after scaling."""
        if self.method == "linear":
            return frequencies / self.factor
        if self.method == "llama3":
            rotation_counts = frequencies * self.trained_length / (2 * math.pi)
            unscaled_weight = (rotation_counts - self.slow_turns) / (self.fast_turns - self.slow_turns)
        else:
            unscaled_weight = 1 - self._compute_yarn_ramp(len(frequencies), base)
        return torch.lerp(frequencies / self.factor, frequencies, unscaled_weight.clamp(0, 1))

    def _compute_yarn_ramp(self, pair_count: int, base: float) -> Tensor:
        start = pair_count * math.log(self.trained_length / (2 * math.pi * self.fast_turns), base)
        end = pair_count * math.log(self.trained_length / (2 * math.pi * self.slow_turns), base)
        if self.method == "yarn":
            start, end = math.floor(start), math.ceil(end)
        start = max(start, 0)
        end = min(end, 2 * pair_count - 1)
        return (torch.arange(pair_count, device="cpu") - start) / (end - start or 1e-3)


class Rotary(zoo.Position):
    """Rotates pairs of query and key channels by angles proportional to the position.

    Args:
        base: The base of the geometric series of frequencies (`rope_theta`).
        fraction: The leading fraction of each head that is rotated.
        layout: "halves" pairs a channel from each half (Llama), "interleaved" pairs neighbours (GPT-J), and
            "halves_reversed" rotates in the opposite direction (nanochat).
        scaling: How the frequencies are scaled for a longer context.
    """

    supports_graph_capture = True

    def __init__(
        self,
        head_dim: int,
        *,
        base: Base = 10000.0,
        fraction: RotatedFraction = 1.0,
        layout: PairLayout = "halves",
        scaling: Scaling | None = None,
    ) -> None:
        super().__init__()
        self.base = base
        self.fraction = fraction
        self.layout = layout
        self.scaling = scaling
        self.amplitude = scaling.amplitude if scaling else 1.0
        self.count_rotated_channels(head_dim)  # Reject an odd count before any weights are loaded.

    def count_rotated_channels(self, head_dim: int) -> int:
        """Return how many leading channels of a head are rotated, or raise `ZooError` if they don't form pairs."""
        channel_count = int(head_dim * self.fraction + 1e-6)
        if channel_count == 0 or channel_count % 2:
            raise zoo.ZooError(f"it needs an even number of channels, and gets {channel_count} of head_dim={head_dim}.")
        return channel_count

    def compute_frequencies(self, channel_count: int, positions: Tensor) -> Tensor:
        """Return the float32 frequency of each pair, broadcastable to `[batch, 1, time, pairs]`."""
        return get_frequency_table(channel_count, self.base, self.scaling, positions.device)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = self.compute_frequencies(self.count_rotated_channels(q.shape[-1]), positions)
        angles = positions[:, None, :, None] * frequencies  # [batch, 1, time, pairs]
        cos, sin = angles.cos(), angles.sin()
        if self.amplitude != 1:
            cos, sin = cos * self.amplitude, sin * self.amplitude
        if self.layout == "halves_reversed":
            sin = -sin
        return self._rotate_pairs(q, cos, sin), self._rotate_pairs(k, cos, sin)

    def _rotate_pairs(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        channel_count = 2 * cos.shape[-1]
        pair_axis, pair_shape = (-1, (-1, 2)) if self.layout == "interleaved" else (-2, (2, -1))
        real, imaginary = x[..., :channel_count].unflatten(-1, pair_shape).unbind(pair_axis)
        pairs = torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], pair_axis)
        rotated = pairs.flatten(-2).to(x.dtype)
        return rotated if channel_count == x.shape[-1] else torch.cat([rotated, x[..., channel_count:]], -1)


class ProportionalRotary(Rotary):
    """RoPE with frequencies spread over the whole head, of which the lowest are set to zero (Gemma 4).

    Args:
        proportion: The fraction of the channel pairs that keep their frequency.
        factor: Divides all the frequencies.
    """

    supports_graph_capture = True

    def __init__(
        self, head_dim: int, *, base: Base = 10000.0, proportion: RotatedFraction = 0.25, factor: Positive = 1.0
    ) -> None:
        super().__init__(head_dim, base=base, scaling=Scaling("linear", factor))
        self.proportion = proportion

    def compute_frequencies(self, channel_count: int, positions: Tensor) -> Tensor:
        pair_count = int(self.proportion * channel_count // 2)
        return get_frequency_table(channel_count, self.base, self.scaling, positions.device, pair_count)


class QueryScaledRotary(Rotary):
    """RoPE that also multiplies queries by `1 + beta · ln(1 + ⌊position / trained_length⌋)` (Ministral 3)."""

    supports_graph_capture = True

    def __init__(
        self,
        head_dim: int,
        *,
        base: Base = 10000.0,
        scaling: Scaling | None = None,
        beta: NonNegative = 0.1,
        trained_length: Count = 8192,
    ) -> None:
        super().__init__(head_dim, base=base, scaling=scaling)
        self.beta = beta
        self.trained_length = trained_length

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        q, k = super().rotate(q, k, positions)
        query_scale = 1 + self.beta * (positions // self.trained_length).float().log1p()
        return q * query_scale[:, None, :, None].to(q.dtype), k


@lru_cache(maxsize=64)  # Not a buffer, which would be cast to half precision with the model.
def get_frequency_table(
    channel_count: int, base: float, scaling: Scaling | None, device: torch.device, nonzero_count: int | None = None
) -> Tensor:
    """Return the float32 frequency of each channel pair. Those after the first `nonzero_count` are zero."""
    frequencies = 1 / base ** (torch.arange(0, channel_count, 2, device="cpu").float() / channel_count)
    if scaling:
        frequencies = scaling.scale_frequencies(frequencies, base)
    if nonzero_count is not None:
        frequencies[nonzero_count:] = 0
    return frequencies.to(device)
