"""Rotary positions whose frequencies depend on the length of the sequence.

When the frequencies change, the cached keys are stale. `length_thresholds` tells the engine when to recompute them.
"""

from functools import lru_cache

import torch
from torch import Tensor

from zoo_plugins.layers.rotary import Base, PairLayout, Rotary, RotatedFraction
from zoo_plugins.options import Count, Positive


class LongRope(Rotary):
    """LongRoPE: divides each frequency by its own factor, from a second list past `trained_length` (Phi-3).

    Args:
        short_factors: One factor per channel pair, for sequences up to `trained_length`. Defaults to ones.
        long_factors: The same for longer sequences.
        amplitude: The factor on the rotated queries and keys.
    """

    supports_graph_capture = True

    def __init__(
        self,
        head_dim: int,
        *,
        base: Base = 10000.0,
        fraction: RotatedFraction = 1.0,
        layout: PairLayout = "halves",
        trained_length: Count = 4096,
        short_factors: tuple[Positive, ...] | None = None,
        long_factors: tuple[Positive, ...] | None = None,
        amplitude: Positive = 1.0,
    ) -> None:
        super().__init__(head_dim, base=base, fraction=fraction, layout=layout)
        pair_count = self.count_rotated_channels(head_dim) // 2
        self.short_factors = short_factors or (1.0,) * pair_count
        self.long_factors = long_factors or (1.0,) * pair_count
        for name, factors in (("short_factors", self.short_factors), ("long_factors", self.long_factors)):
            if len(factors) != pair_count:
                raise ValueError(f"{name} needs one value for each of {pair_count} channel pairs, got {len(factors)}.")
        self.amplitude = amplitude
        self.trained_length = trained_length
        self.length_thresholds = (trained_length,)

    def compute_frequencies(self, channel_count: int, positions: Tensor) -> Tensor:
        short_frequencies = _get_divided_frequencies(self.base, self.short_factors, positions.device)
        long_frequencies = _get_divided_frequencies(self.base, self.long_factors, positions.device)
        is_long = compute_sequence_lengths(positions) > self.trained_length
        return torch.where(is_long, long_frequencies, short_frequencies)


class DynamicRotary(Rotary):
    """Dynamic NTK scaling: the base grows with each token past `trained_length`, faster with a larger `factor`."""

    supports_graph_capture = True

    def __init__(
        self,
        head_dim: int,
        context_length: int,
        *,
        base: Base = 10000.0,
        fraction: RotatedFraction = 1.0,
        layout: PairLayout = "halves",
        trained_length: Count = 4096,
        factor: Positive = 1.0,
    ) -> None:
        super().__init__(head_dim, base=base, fraction=fraction, layout=layout)
        if self.count_rotated_channels(head_dim) == 2:
            raise ValueError(f"it needs at least 4 channels, and fraction={fraction} gives 2 of {head_dim}.")
        self.trained_length = trained_length
        self.factor = factor
        self.length_thresholds = range(trained_length, context_length)

    def compute_frequencies(self, channel_count: int, positions: Tensor) -> Tensor:
        excess_length = (compute_sequence_lengths(positions) - self.trained_length).clamp(min=0)
        base_growth = 1 + self.factor * excess_length / self.trained_length
        exponents = torch.arange(0, channel_count, 2, device=positions.device) / (channel_count - 2)
        return super().compute_frequencies(channel_count, positions) / base_growth**exponents


def compute_sequence_lengths(positions: Tensor) -> Tensor:  # [batch, time] -> [batch, 1, time, 1]
    """Return the length of the sequence that each token is in. In a packed row, position 0 starts a sequence."""
    last_positions = positions
    if positions.shape[1] > 1:
        sequence_ids = (positions == 0).cumsum(1)
        maxima = positions.new_zeros(len(positions), positions.shape[1] + 1)
        last_positions = maxima.scatter_reduce(1, sequence_ids, positions, "amax").gather(1, sequence_ids)
    return last_positions[:, None, :, None] + 1


@lru_cache(maxsize=64)
def _get_divided_frequencies(base: float, factors: tuple[float, ...], device: torch.device) -> Tensor:
    exponents = torch.arange(len(factors), device="cpu") / len(factors)
    return (1 / (torch.tensor(factors, device="cpu") * base**exponents)).to(device)
