"""Multi-head latent attention (DeepSeek-AI, 2024)."""

import torch
from torch import Tensor, nn

import zoo
from zoo_plugins.mixers.group_norm import GroupRMSNorm
from zoo_plugins.options import Count, Positive, Rate


class MultiHeadLatentAttention(zoo.Attention):
    """Attention whose keys and values are projections of one small latent, which is all that it caches (DeepSeek-V3).

    A query or key has `content_dim` channels from the latent, and `head_dim` channels that the position part rotates,
    so the KV cache holds `latent_dim + head_dim` numbers for each token. `query_latent_dim` also gives the query
    projection a low rank. Unless set, `latent_dim` is `emb_dim / 4`, `content_dim` and `value_dim` are `head_dim`,
    `scale` is 1/√(content_dim + head_dim), and `dropout` follows `drop_rate`.
    """

    stepwise = True
    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        qkv_bias: bool = True,
        drop_rate: float = 0.0,
        *,
        latent_dim: Count | None = None,
        query_latent_dim: Count | None = None,
        content_dim: Count | None = None,
        value_dim: Count | None = None,
        scale: Positive | None = None,
        dropout: Rate | None = None,
        eps: Positive = 1e-6,
    ) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.head_dim = head_dim
        self.latent_dim = latent_dim or max(emb_dim // 4, 1)
        self.content_dim = content_dim or head_dim
        self.value_dim = value_dim or head_dim
        self.scale = scale or (self.content_dim + head_dim) ** -0.5
        self.dropout = drop_rate if dropout is None else dropout
        self.query_latent_dim = query_latent_dim
        query_width = n_heads * (self.content_dim + head_dim)
        if query_latent_dim is None:
            self.q = nn.Linear(emb_dim, query_width, bias=False)
        else:
            self.q_down = nn.Linear(emb_dim, query_latent_dim, bias=qkv_bias)
            self.q_norm = GroupRMSNorm(query_latent_dim, eps)
            self.q_up = nn.Linear(query_latent_dim, query_width, bias=False)
        self.kv_down = nn.Linear(emb_dim, self.latent_dim + head_dim, bias=qkv_bias)
        self.kv_norm = GroupRMSNorm(self.latent_dim, eps)
        # This is no nn.Linear, because it is never applied to the latent: `forward` multiplies by its slices.
        kv_width = n_heads * (self.content_dim + self.value_dim)
        self.kv_up = nn.Parameter(torch.randn(kv_width, self.latent_dim) * self.latent_dim**-0.5)
        self.out = nn.Linear(n_heads * self.value_dim, emb_dim, bias=qkv_bias)
        self.out_dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        q = self.q(x) if self.query_latent_dim is None else self.q_up(self.q_norm(self.q_down(x)))
        q = q.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)  # [batch, heads, time, content_dim + head_dim]
        q_content, q_rotary = q.split_with_sizes([self.content_dim, self.head_dim], dim=-1)
        latent, k_rotary = self.kv_down(x)[:, None].split_with_sizes([self.latent_dim, self.head_dim], dim=-1)
        q_rotary, k_rotary = ctx.position.rotate(q_rotary, k_rotary, ctx.positions)

        # q·(k_up @ latent) equals (q @ k_up)·latent, so every head can attend to the latent itself.
        kv_up = self.kv_up.unflatten(0, (self.n_heads, -1))  # [heads, content_dim + value_dim, latent_dim]
        k_up, v_up = kv_up.split_with_sizes([self.content_dim, self.value_dim], dim=1)
        q = torch.cat([torch.einsum("bhtc,hcl->bhtl", q_content, k_up), q_rotary], dim=-1)
        k = torch.cat([self.kv_norm(latent), k_rotary], dim=-1)  # [batch, 1, time, latent_dim + head_dim]
        mixed_latents = ctx.attend(
            self, q, k, None, value_dim=self.latent_dim, rotate=False, scale=self.scale, dropout=self.dropout
        )
        head_outputs = torch.einsum("bhtl,hvl->bthv", mixed_latents, v_up)
        return self.out_dropout(self.out(head_outputs.flatten(2)))
