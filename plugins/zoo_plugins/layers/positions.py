"""Position encodings other than rotary. Tables are computed in float32, whatever the model's dtype."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import zoo
from zoo_plugins.options import Count, Index, Positive


class NoPosition(zoo.Position):
    """No position encoding (NoPE): only the causal mask carries the order."""

    supports_graph_capture = True


class LearnedPosition(zoo.Position, nn.Embedding):
    """Adds a learned vector for each position (GPT-2). OPT and BART skip the first `offset` rows."""

    supports_graph_capture = True

    def __init__(self, context_length: int, emb_dim: int, *, offset: Index = 0) -> None:
        super().__init__(context_length + offset, emb_dim)
        self.context_length = context_length
        self.offset = offset

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        if positions.shape[1] > self.context_length:  # Only a padded or packed row may be this long.
            token_count = int(positions.max()) + 1
            if token_count > self.context_length:
                raise zoo.ZooError(f"the input has {token_count} tokens, and the context holds {self.context_length}.")
        return x + self(positions + self.offset)


class SinusoidalPosition(zoo.Position):
    """Adds sines and cosines of geometrically decreasing frequency (the 2017 Transformer).

    Args:
        layout: "interleaved" alternates sines and cosines, and "halves" puts all the sines first (Marian).
    """

    supports_graph_capture = True

    def __init__(self, *, base: Positive = 10000.0, layout: Literal["interleaved", "halves"] = "interleaved") -> None:
        super().__init__()
        self.base = base
        self.layout = layout

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        emb_dim = x.shape[-1]
        frequencies = self.base ** -(torch.arange(0, emb_dim, 2, device=x.device).float() / emb_dim)
        angles = positions[..., None] * frequencies  # [batch, time, emb_dim / 2]
        encoding = torch.stack([angles.sin(), angles.cos()], dim=-1 if self.layout == "interleaved" else -2)
        return x + encoding.flatten(-2)[..., :emb_dim].to(x.dtype)


class Alibi(zoo.Position):
    """ALiBi: lowers each attention score in proportion to the distance, with a slope per head (BLOOM)."""

    supports_graph_capture = True

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        power_of_two = 2 ** int(math.log2(n_heads))
        exponents = [head + 1.0 for head in range(power_of_two)]
        exponents += [head + 0.5 for head in range(n_heads - power_of_two)]  # Further heads take the slopes between.
        self.slopes = tuple(2 ** (-8 * exponent / power_of_two) for exponent in exponents)

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        distance = (query_positions[:, None, :, None] - key_positions[:, None, None, :]).abs()
        return -torch.tensor(self.slopes, device=distance.device)[:, None, None] * distance


class RelativePosition(zoo.Position, nn.Embedding):
    """Adds a learned attention bias for each head and distance. Large distances share logarithmic buckets (T5)."""

    supports_graph_capture = True

    def __init__(
        self,
        n_heads: int,
        causal: bool,
        *,
        buckets: Annotated[int, Field(ge=4)] = 32,
        max_distance: Count = 128,
    ) -> None:
        super().__init__(buckets, n_heads)
        self.causal = causal
        self.max_distance = max_distance
        self.buckets_per_direction = buckets if causal else buckets // 2
        self.exact_bucket_count = self.buckets_per_direction // 2
        if max_distance <= self.exact_bucket_count:
            raise ValueError(
                f"max_distance must be above {self.exact_bucket_count} for buckets={buckets}, got {max_distance}."
            )

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        offset = key_positions[:, None, :] - query_positions[:, :, None]  # [batch, time, keys]
        distance = offset.abs()
        exact_count = self.exact_bucket_count
        log_fraction = (distance.clamp(min=exact_count) / exact_count).log() / math.log(self.max_distance / exact_count)
        log_bucket = exact_count + (log_fraction * (self.buckets_per_direction - exact_count)).long()
        bucket = torch.where(distance < exact_count, distance, log_bucket.clamp(max=self.buckets_per_direction - 1))
        if not self.causal:
            bucket = bucket + self.buckets_per_direction * (offset > 0)
        return self(bucket).permute(0, 3, 1, 2)
