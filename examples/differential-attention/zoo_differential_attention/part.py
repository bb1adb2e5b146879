"""Differential attention (Ye et al., 2024)."""

import math

import torch
from torch import Tensor, nn

import zoo


class DifferentialAttention(zoo.Attention):
    """Each pair of heads subtracts one softmax from the other, which cancels the attention that both pay to noise.

    The second softmax is weighted by λ, which starts at a value that depends on the layer, plus a learned `shift`.
    """

    stepwise = True
    supports_graph_capture = True

    def __init__(self, emb_dim: int, n_heads: int, head_dim: int, layer: int) -> None:
        super().__init__()
        if n_heads % 2:
            raise ValueError(f"it pairs heads, so n_heads must be even, got n_heads={n_heads}.")
        self.n_heads = n_heads
        self.initial_lambda = 0.8 - 0.6 * math.exp(-0.3 * layer)
        self.qkv = nn.Linear(emb_dim, 3 * n_heads * head_dim)
        self.shift = nn.Parameter(torch.zeros(n_heads // 2, 1, 1))
        self.norm = nn.RMSNorm(2 * head_dim, eps=1e-5)
        self.out = nn.Linear(n_heads * head_dim, emb_dim)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        qkv = self.qkv(x).unflatten(-1, (3, self.n_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # [batch, heads, time, head_dim]
        pair_values = torch.cat(v.chunk(2, dim=1), dim=-1)  # [batch, pairs, time, 2 × head_dim]
        first, second = ctx.attend(self, q, k, pair_values.repeat(1, 2, 1, 1)).chunk(2, dim=1)
        difference = first - (self.initial_lambda + self.shift) * second
        head_outputs = self.norm(difference) * (1 - self.initial_lambda)
        return self.out(head_outputs.transpose(1, 2).flatten(2))
