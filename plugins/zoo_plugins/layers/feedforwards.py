"""Dense feed-forward sublayers. `x` is `[..., emb_dim]` throughout."""

import math

import torch
from torch import Tensor, nn

import zoo
from zoo_plugins.options import Count, Positive

FLOAT16_HEADROOM = 64  # A power of two, so dividing and multiplying by it is exact.


class MLP(zoo.FeedForward):
    """A linear projection to `hidden_dim`, an activation, and a projection back.

    Args:
        hidden_dim: The inner width. Defaults to 4 × emb_dim.
        linear_bias: Whether the projections have biases. Defaults to `bias`.
        float32_output: Whether a float16 model returns float32 here, and so has a float32 residual stream. T5's
            outputs exceed the range of float16. It requires the norm `rmsnorm`. With biases, or in other
            dtypes, it has no effect.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        activation: zoo.Factory[zoo.Activation],
        bias: bool = True,
        drop_rate: float = 0.0,
        *,
        hidden_dim: Count | None = None,
        linear_bias: bool | None = None,
        float32_output: bool | None = None,
    ) -> None:
        super().__init__()
        self.hidden_dim = hidden_dim or self.get_default_hidden_dim(emb_dim)
        self.linear_bias = bias if linear_bias is None else linear_bias
        self.float32_output = bool(float32_output)
        self.up = nn.Linear(emb_dim, self.hidden_dim, bias=self.linear_bias)
        self.activation = activation()
        self.down = nn.Linear(self.hidden_dim, emb_dim, bias=self.linear_bias)
        self.dropout = nn.Dropout(drop_rate)

    @staticmethod
    def get_default_hidden_dim(emb_dim: int) -> int:
        """Return the inner width to use when `hidden_dim` is not set."""
        return 4 * emb_dim

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        hidden = self.compute_hidden(x)
        if self.float32_output and hidden.dtype == torch.float16 and not self.linear_bias:
            return self.dropout(self.down(hidden / FLOAT16_HEADROOM).float() * FLOAT16_HEADROOM)
        return self.dropout(self.down(hidden))

    def compute_hidden(self, x: Tensor) -> Tensor:  # -> [..., hidden_dim]
        """Return the input of the `down` projection."""
        return self.activation(self.up(x))

    def splits(self) -> dict[str, str]:
        if list(self.activation.parameters()):  # A learned activation needs all the channels.
            return {}
        column_wise = {name: "outputs" for name in ("gate", "up") if hasattr(self, name)}
        return column_wise | {"down": "inputs"}


class GatedMLP(MLP):
    """An MLP in which one projection gates another (Llama). The default width, 8/3 × emb_dim, gives `mlp`'s size."""

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        activation: zoo.Factory[zoo.Activation],
        bias: bool = True,
        drop_rate: float = 0.0,
        *,
        hidden_dim: Count | None = None,
        linear_bias: bool | None = None,
        float32_output: bool | None = None,
    ) -> None:
        super().__init__(
            emb_dim,
            activation,
            bias,
            drop_rate,
            hidden_dim=hidden_dim,
            linear_bias=linear_bias,
            float32_output=float32_output,
        )
        self.gate = nn.Linear(emb_dim, self.hidden_dim, bias=self.linear_bias)

    @staticmethod
    def get_default_hidden_dim(emb_dim: int) -> int:
        return 8 * math.ceil(emb_dim / 3)

    def compute_hidden(self, x: Tensor) -> Tensor:
        return self.activation(self.gate(x)) * self.up(x)


class ClampedSwiGLU(zoo.FeedForward):
    """gpt-oss's expert: `gate · sigmoid(alpha · gate) · (up + 1)`, with `gate` and `up` clamped to `limit`."""

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        bias: bool = True,
        drop_rate: float = 0.0,
        *,
        hidden_dim: Count | None = None,
        alpha: Positive = 1.702,
        limit: Positive = 7.0,
    ) -> None:
        super().__init__()
        self.hidden_dim = hidden_dim or GatedMLP.get_default_hidden_dim(emb_dim)
        self.alpha = alpha
        self.limit = limit
        self.gate = nn.Linear(emb_dim, self.hidden_dim, bias=bias)
        self.up = nn.Linear(emb_dim, self.hidden_dim, bias=bias)
        self.down = nn.Linear(self.hidden_dim, emb_dim, bias=bias)
        self.dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        gate = self.gate(x).clamp(max=self.limit)
        up = self.up(x).clamp(-self.limit, self.limit)
        return self.dropout(self.down(gate * (self.alpha * gate).sigmoid() * (up + 1)))
