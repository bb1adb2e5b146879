"""Blocks, which connect norms, sublayers and residuals. `x` is `[batch, time, emb_dim]` throughout."""

from torch import Tensor

import zoo
from zoo import Context
from zoo_plugins.options import Positive

NormFactory = zoo.Factory[zoo.Norm]
AttentionFactory = zoo.Factory[zoo.Attention]
FeedForwardFactory = zoo.Factory[zoo.FeedForward]


class TransformerBlock(zoo.Block):
    """The base of blocks with an attention and a feed-forward sublayer, each with a norm."""

    def __init__(self, norm: NormFactory, attention: AttentionFactory, feedforward: FeedForwardFactory) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention()
        self.feedforward_norm = norm()
        self.feedforward = feedforward()


class PreNormBlock(TransformerBlock):
    """Normalizes the input of each sublayer, and leaves the residual path unchanged (GPT-2).

    Args:
        residual_multiplier: The factor on each sublayer's output (Granite). Defaults to 1.
    """

    supports_graph_capture = True

    def __init__(
        self,
        norm: NormFactory,
        attention: AttentionFactory,
        feedforward: FeedForwardFactory,
        *,
        residual_multiplier: Positive | None = None,
    ) -> None:
        super().__init__(norm, attention, feedforward)
        self.residual_multiplier = residual_multiplier or 1.0

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self._scale_output(self.attention(self.attention_norm(x), ctx))
        return x + self._scale_output(self.feedforward(self.feedforward_norm(x), ctx))

    def _scale_output(self, output: Tensor) -> Tensor:
        return output if self.residual_multiplier == 1 else output * self.residual_multiplier


class PostNormBlock(TransformerBlock):
    """Normalizes after each residual sum (the 2017 Transformer, GPT-1)."""

    supports_graph_capture = True
    final_norm = False

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = self.attention_norm(x + self.attention(x, ctx))
        return self.feedforward_norm(x + self.feedforward(x, ctx))


class OutputNormBlock(TransformerBlock):
    """Normalizes the output of each sublayer before the residual sum, and not its input (OLMo 2)."""

    supports_graph_capture = True

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self.attention_norm(self.attention(x, ctx))
        return x + self.feedforward_norm(self.feedforward(x, ctx))


class SandwichBlock(TransformerBlock):
    """Normalizes both the input and the output of each sublayer (Gemma 2 and 3)."""

    supports_graph_capture = True

    def __init__(self, norm: NormFactory, attention: AttentionFactory, feedforward: FeedForwardFactory) -> None:
        super().__init__(norm, attention, feedforward)
        self.attention_output_norm = norm()
        self.feedforward_output_norm = norm()

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self.attention_output_norm(self.attention(self.attention_norm(x), ctx))
        return x + self.feedforward_output_norm(self.feedforward(self.feedforward_norm(x), ctx))


class ParallelBlock(TransformerBlock):
    """Runs both sublayers on the same input, and adds both outputs to it (GPT-NeoX)."""

    supports_graph_capture = True

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return x + (self.attention(self.attention_norm(x), ctx) + self.feedforward(self.feedforward_norm(x), ctx))


class SharedNormParallelBlock(zoo.Block):
    """A parallel block whose sublayers share one norm (GPT-J, Phi)."""

    supports_graph_capture = True

    def __init__(self, norm: NormFactory, attention: AttentionFactory, feedforward: FeedForwardFactory) -> None:
        super().__init__()
        self.norm = norm()
        self.attention = attention()
        self.feedforward = feedforward()

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        normalized = self.norm(x)
        return x + (self.attention(normalized, ctx) + self.feedforward(normalized, ctx))


class NoResidualBlock(TransformerBlock):
    """Replaces the input with each sublayer's output. It is the ablation baseline for residual connections."""

    supports_graph_capture = True

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = self.attention(self.attention_norm(x), ctx)
        return self.feedforward(self.feedforward_norm(x), ctx)


class AttentionOnlyBlock(zoo.Block):
    """A Pre-LN block with an attention sublayer and no feed-forward (Mamba-2, Nemotron-H)."""

    supports_graph_capture = True

    def __init__(self, norm: NormFactory, attention: AttentionFactory) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention()

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return x + self.attention(self.attention_norm(x), ctx)


class FeedForwardOnlyBlock(zoo.Block):
    """A Pre-LN block with a feed-forward sublayer and no attention (Nemotron-H)."""

    supports_graph_capture = True

    def __init__(self, norm: NormFactory, feedforward: FeedForwardFactory) -> None:
        super().__init__()
        self.feedforward_norm = norm()
        self.feedforward = feedforward()

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        return x + self.feedforward(self.feedforward_norm(x), ctx)


class CrossAttentionBlock(TransformerBlock):
    """The base of decoder blocks that attend to the encoder's output between their two sublayers."""

    def __init__(
        self,
        norm: NormFactory,
        attention: AttentionFactory,
        feedforward: FeedForwardFactory,
        *,
        cross_attention: AttentionFactory = "cross",  # type: ignore[assignment]
    ) -> None:
        super().__init__(norm, attention, feedforward)
        self.cross_norm = norm()
        self.cross_attention = cross_attention()


class PreNormCrossBlock(CrossAttentionBlock):
    """Pre-LN, with cross-attention to an encoder (T5)."""

    supports_graph_capture = True

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self.attention(self.attention_norm(x), ctx)
        x = x + self.cross_attention(self.cross_norm(x), ctx)
        return x + self.feedforward(self.feedforward_norm(x), ctx)


class PostNormCrossBlock(CrossAttentionBlock):
    """Post-LN, with cross-attention to an encoder (the 2017 Transformer, BART)."""

    supports_graph_capture = True
    final_norm = False

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = self.attention_norm(x + self.attention(x, ctx))
        x = self.cross_norm(x + self.cross_attention(x, ctx))
        return self.feedforward_norm(x + self.feedforward(x, ctx))
