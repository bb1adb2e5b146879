"""Falcon-H1's block and feed-forward, with its µP multipliers."""

from torch import Tensor

import zoo
from zoo_plugins.layers.blocks import AttentionFactory, FeedForwardFactory, NormFactory, TransformerBlock
from zoo_plugins.layers.feedforwards import GatedMLP
from zoo_plugins.options import Count, Positive


class ParallelMixersBlock(TransformerBlock):
    """A pre-norm block in which attention and a second `mixer` read the same input and add their outputs (Falcon-H1).

    Args:
        attention_input_multiplier: The factor on the attention's input.
        attention_multiplier: The factor on the attention's output.
        mixer_multiplier: The factor on the mixer's output.
    """

    supports_graph_capture = True

    def __init__(
        self,
        norm: NormFactory,
        attention: AttentionFactory,
        feedforward: FeedForwardFactory,
        *,
        mixer: AttentionFactory = "mamba2",  # type: ignore[assignment]
        attention_input_multiplier: Positive = 1.0,
        attention_multiplier: Positive = 1.0,
        mixer_multiplier: Positive = 1.0,
    ) -> None:
        super().__init__(norm, attention, feedforward)
        self.mixer = mixer()
        self.attention_input_multiplier = attention_input_multiplier
        self.attention_multiplier = attention_multiplier
        self.mixer_multiplier = mixer_multiplier

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        normalized = self.attention_norm(x)
        attention_output = self.attention(normalized * self.attention_input_multiplier, ctx)
        mixer_output = self.mixer(normalized, ctx)
        x = x + (attention_output * self.attention_multiplier + mixer_output * self.mixer_multiplier)
        return x + self.feedforward(self.feedforward_norm(x), ctx)


class ScaledGatedMLP(GatedMLP):
    """A gated MLP with constant factors on the activation's input and on the output (Falcon-H1)."""

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        activation: zoo.Factory[zoo.Activation],
        bias: bool = True,
        drop_rate: float = 0.0,
        *,
        hidden_dim: Count | None = None,
        gate_multiplier: Positive = 1.0,
        output_multiplier: Positive = 1.0,
    ) -> None:
        super().__init__(emb_dim, activation, bias, drop_rate, hidden_dim=hidden_dim)
        self.gate_multiplier = gate_multiplier
        self.output_multiplier = output_multiplier

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [..., emb_dim]
        hidden = self.activation(self.gate(x) * self.gate_multiplier) * self.up(x)
        return self.dropout(self.down(hidden) * self.output_multiplier)
