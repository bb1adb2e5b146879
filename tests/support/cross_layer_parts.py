"""Third-party parts that use each feature of the context, written against the public interface only."""

import torch
from torch import nn

import zoo


class ConfigurableAttention(zoo.Attention):
    """Passes its options to `ctx.attend`, and can mix in the values of an earlier layer."""

    stepwise = True
    supports_graph_capture = True

    def __init__(
        self,
        emb_dim,
        n_heads,
        head_dim,
        *,
        window: int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        value_dim: int | None = None,
        source_layer: int | None = None,
        value_residual: bool = False,
    ):
        super().__init__()
        self.n_heads = n_heads
        self.arguments = {"window": window, "softcap": softcap, "value_dim": value_dim, "kv_layer": source_layer}
        self.value_residual = value_residual
        self.qkv = nn.Linear(emb_dim, 3 * n_heads * head_dim)
        self.sinks = nn.Parameter(torch.zeros(n_heads)) if sinks else None
        self.out = nn.Linear(n_heads * (value_dim or head_dim), emb_dim)

    def forward(self, x, ctx):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        if self.value_residual:
            previous_values = ctx.get_shared("values")
            v = v if previous_values is None else v * previous_values.sigmoid()
            ctx.set_shared("values", v)
        if self.arguments["kv_layer"] is not None:
            k = v = None
        if self.arguments["value_dim"] is not None:
            v = None
        output = ctx.attend(self, q, k, v, sinks=self.sinks, **self.arguments)
        return self.out(output.transpose(1, 2).flatten(2))


class ConvolutionMixer(zoo.Attention):
    """Mixes positions with a short convolution only."""

    stepwise = True
    supports_graph_capture = True

    def __init__(self, emb_dim, *, kernel_size: int = 3):
        super().__init__()
        self.filters = nn.Parameter(torch.full((emb_dim, kernel_size), 0.3))
        self.bias = nn.Parameter(torch.zeros(emb_dim))

    def forward(self, x, ctx):
        return ctx.causal_conv1d(self, x, self.filters, self.bias)


class RunningSumMixer(zoo.Attention):
    """Returns the sum of the inputs so far, and reads its state with two calls."""

    stepwise = True
    supports_graph_capture = True

    def __init__(self, emb_dim):
        super().__init__()
        self.projection = nn.Linear(emb_dim, emb_dim)

    def new_state(self, slots):
        return {"sum": torch.zeros(slots, 1, self.projection.out_features)}

    def forward(self, x, ctx):
        x = self.projection(x)
        sums = ctx.state(self)["sum"] + ctx.mask_within[:, 0].float() @ x
        ctx.state(self)["sum"] = sums[:, -1:]
        return (sums / (ctx.positions[..., None] + 1)).tanh()


class DoubleMixingBlock(zoo.Block):
    """Calls one attention part twice."""

    supports_graph_capture = True

    def __init__(self, norm, attention):
        super().__init__()
        self.norm = norm()
        self.attention = attention()

    def forward(self, x, ctx):
        x = x + self.attention(self.norm(x), ctx)
        return x + self.attention(self.norm(x), ctx)


class TokenGateInputs(zoo.LayerInputs):
    """Shares one gate per token and layer."""

    supports_graph_capture = True

    def __init__(self, vocab_size, n_layers):
        super().__init__()
        self.gates = nn.Embedding(vocab_size, n_layers)

    def forward(self, x, ctx):
        ctx.set_shared("gates", self.gates(ctx.input_ids))


class TokenGatedFeedForward(zoo.FeedForward):
    """Scales its output by this layer's gate, and by the depth."""

    supports_graph_capture = True

    def __init__(self, emb_dim, layer, n_layers):
        super().__init__()
        self.layer = layer
        self.depth_scale = n_layers**-0.5
        self.projection = nn.Linear(emb_dim, emb_dim)

    def forward(self, x, ctx):
        gate = ctx.get_shared("gates")[..., self.layer, None]
        return self.projection(x) * (1 + gate) * self.depth_scale


@zoo.hookimpl
def zoo_register(registry):
    registry.add("attention", "configurable", ConfigurableAttention)
    registry.add("attention", "convolution_mixer", ConvolutionMixer)
    registry.add("attention", "running_sum", RunningSumMixer)
    registry.add("block", "double_mixing", DoubleMixingBlock)
    registry.add("layer_inputs", "token_gates", TokenGateInputs)
    registry.add("feedforward", "token_gated", TokenGatedFeedForward)
