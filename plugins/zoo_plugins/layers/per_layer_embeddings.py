"""Gemma 4's per-layer embeddings: a small extra input vector for each token and layer, and the block that reads it."""

import torch
from torch import Tensor, nn

import zoo
from zoo_plugins.layers.blocks import AttentionFactory, FeedForwardFactory, NormFactory, SandwichBlock
from zoo_plugins.options import Count, Index

LAYER_INPUTS = "per_layer_inputs"  # [batch, time, n_layers, width]


class PerLayerEmbedding(zoo.LayerInputs):
    """Sums a token embedding for each layer and a projection of the main embedding, for the block `per_layer`.

    Args:
        width: The width of each layer's vector.
        row_count: The number of rows in the table. Defaults to `vocab_size`.
    """

    supports_graph_capture = True

    def __init__(
        self,
        vocab_size: int,
        emb_dim: int,
        n_layers: int,
        norm: NormFactory,
        *,
        width: Count = 16,
        row_count: Count | None = None,
    ) -> None:
        super().__init__()
        self.width = width
        self.row_count = row_count or vocab_size
        if self.row_count < vocab_size:
            raise ValueError(f"row_count must be at least vocab_size={vocab_size}, got {row_count}.")
        self.embedding = nn.Embedding(self.row_count, n_layers * width)
        self.projection = nn.Linear(emb_dim, n_layers * width, bias=False)
        self.norm = norm(emb_dim=width)

    def forward(self, x: Tensor, ctx: zoo.Context) -> None:
        embedded = self.embedding(ctx.input_ids) * self.width**0.5
        projected = self.projection(x) * x.shape[-1] ** -0.5
        layer_shape = (-1, self.width)
        layer_inputs = embedded.unflatten(-1, layer_shape) + self.norm(projected.unflatten(-1, layer_shape))
        ctx.set_shared(LAYER_INPUTS, layer_inputs * 0.5**0.5)


class PerLayerBlock(SandwichBlock):
    """A sandwich block, then a narrow MLP gated by the layer's own embedding, then a stored output scale (Gemma 4).

    Args:
        width: The `width` of the layer inputs `per_layer_embedding`. With 0, the block has no narrow MLP.
        experts: A second feed-forward beside the first, which reads the residual stream without the block's norm.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        layer: int,
        norm: NormFactory,
        attention: AttentionFactory,
        feedforward: FeedForwardFactory,
        activation: zoo.Factory[zoo.Activation],
        *,
        width: Index = 0,
        experts: FeedForwardFactory | None = None,
    ) -> None:
        super().__init__(norm, attention, feedforward)
        self.layer = layer
        self.width = width
        self.output_scale = nn.Buffer(torch.ones(1))
        layer_input_norm = norm()  # It is created even if unused, so that the next norm keeps its address.
        self.experts = experts() if experts else None
        if experts:
            self.dense_output_norm = norm()
        if width:
            self.up = nn.Linear(emb_dim, width, bias=False)
            self.activation = activation()
            self.down = nn.Linear(width, emb_dim, bias=False)
            self.layer_input_norm = layer_input_norm

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        x = x + self.attention_output_norm(self.attention(self.attention_norm(x), ctx))
        feedforward_output = self.feedforward(self.feedforward_norm(x), ctx)
        if self.experts is not None:
            feedforward_output = self.dense_output_norm(feedforward_output) + self.experts(x, ctx)
        x = x + self.feedforward_output_norm(feedforward_output)
        if self.width:
            hidden = self.activation(self.up(x)) * self._get_layer_input(ctx)
            x = x + self.layer_input_norm(self.down(hidden))
        return x * self.output_scale

    def _get_layer_input(self, ctx: zoo.Context) -> Tensor:
        layer_inputs = ctx.get_shared(LAYER_INPUTS)
        if layer_inputs is None or layer_inputs.shape[-1] != self.width:
            raise zoo.ZooError(
                f'the block "per_layer" with width={self.width} requires '
                f'layer_inputs = {{ type = "per_layer_embedding", width = {self.width} }}.'
            )
        return layer_inputs[:, :, self.layer]
