"""A third-party plugin in one file, with a norm, a block and an attention."""

import torch

import zoo


class DynamicTanh(zoo.Norm):
    """A scaled tanh in place of normalization."""

    def __init__(self, emb_dim: int, *, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.tensor([alpha]))
        self.weight = torch.nn.Parameter(torch.ones(emb_dim))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * torch.tanh(self.alpha * x)


class ScaledResidual(zoo.Block):
    """A pre-norm block that multiplies the output of each sublayer by `scale`."""

    def __init__(self, norm, attention, feedforward, *, scale: float = 1.0) -> None:
        super().__init__()
        self.n1 = norm()
        self.mix = attention()
        self.n2 = norm()
        self.mlp = feedforward()
        self.scale = scale

    def forward(self, x: torch.Tensor, ctx: zoo.Context) -> torch.Tensor:
        x = x + self.scale * self.mix(self.n1(x), ctx)
        return x + self.scale * self.mlp(self.n2(x), ctx)


class GatedAttention(zoo.Attention):
    """Attention with a sigmoid gate on its output."""

    stepwise = True  # Tokens interact only through ctx.attend, so it supports the KV cache.

    def __init__(self, emb_dim: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.qkv = torch.nn.Linear(emb_dim, 3 * emb_dim)
        self.gate = torch.nn.Linear(emb_dim, emb_dim)
        self.out = torch.nn.Linear(emb_dim, emb_dim)

    def forward(self, x: torch.Tensor, ctx: zoo.Context) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        head_outputs = ctx.attend(self, q, k, v)  # [batch, heads, time, head_dim]
        return self.out(head_outputs.transpose(1, 2).flatten(2) * self.gate(x).sigmoid())


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("norm", "dyt", DynamicTanh)
    registry.add("block", "scaled", ScaledResidual)
    registry.add("attention", "gated", GatedAttention)
