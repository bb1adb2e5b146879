"""Multi-head self-attention and cross-attention. `attention_variants.py` has the subclasses."""

from typing import Literal

import torch
from torch import Tensor, nn

import zoo
from zoo_plugins.options import Count, Positive, Rate

QKNorm = bool | Literal["after_rotation", "per_head", "projection"]


class MultiHeadAttention(zoo.Attention):
    """Scaled dot-product self-attention with several heads.

    Args:
        n_kv_heads: Key and value heads. Fewer than `n_heads` gives grouped-query attention.
        window: The sliding window in tokens, including the query's own.
        qk_norm: True normalizes each query and key head before the rotary position is applied, and
            "after_rotation" after it. "per_head" gives each head its own norm weights. "projection" normalizes
            all heads as one vector.
        scale: The factor on attention scores. Defaults to 1/√head_dim.
        softcap: Limits scores to `softcap * tanh(score / softcap)` (Gemma 2).
        clip: Clamps queries, keys and values to ±`clip` (OLMo).
        out_bias: Whether the output projection has a bias. Defaults to `bias`.
        dropout: Dropout on the attention weights. Defaults to `drop_rate`.
    """

    stepwise = True
    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm] | None = None,
        bias: bool = True,
        qkv_bias: bool = True,
        drop_rate: float = 0.0,
        *,
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        softcap: Positive | None = None,
        clip: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.n_kv_heads = n_kv_heads or n_heads
        if n_heads % self.n_kv_heads:
            raise ValueError(f"n_heads {n_heads} is not a multiple of n_kv_heads {n_kv_heads}.")
        self.head_dim = head_dim
        self.window = window
        self.qk_norm = qk_norm if norm else False
        self.scale = scale or head_dim**-0.5
        self.softcap = softcap
        self.clip = clip
        self.dropout = drop_rate if dropout is None else dropout
        self.sinks: Tensor | None = None

        self.qkv = nn.Linear(emb_dim, sum(self.get_head_counts()) * head_dim, bias=qkv_bias)
        if norm and qk_norm:
            self.q_norm = _create_qk_norm(norm, qk_norm, n_heads, head_dim)
            self.k_norm = _create_qk_norm(norm, qk_norm, self.n_kv_heads, head_dim)
        self.out = nn.Linear(n_heads * head_dim, emb_dim, bias=bias if out_bias is None else out_bias)
        self.out_dropout = nn.Dropout(drop_rate)

    def get_head_counts(self) -> list[int]:
        """Return the head count of each projection in `qkv`, in order."""
        return [self.n_heads, self.n_kv_heads, self.n_kv_heads]

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        heads = self.compute_heads(x, ctx)
        return self.out_dropout(self.out(merge_heads(heads)))

    def compute_heads(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # -> [batch, heads, time, head_dim]
        """Return the output of each head, before the output projection."""
        q, k, v = self.project_qkv(x, ctx)
        rotate_first = self.qk_norm == "after_rotation"
        if rotate_first:
            q, k = ctx.position.rotate(q, k, ctx.positions)
        if self.qk_norm == "projection":
            q = split_heads(self.q_norm(merge_heads(q)), self.head_dim)
            k = split_heads(self.k_norm(merge_heads(k)), self.head_dim)
        elif self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.clip:
            q, k, v = (tensor.clamp(-self.clip, self.clip) for tensor in (q, k, v))
        return ctx.attend(
            self,
            q,
            k,
            v,
            window=self.window,
            scale=self.scale,
            dropout=self.dropout,
            softcap=self.softcap,
            sinks=self.sinks,
            rotate=not rotate_first,
        )

    def project_qkv(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, ...]:
        """Return the queries, keys and values, each `[batch, heads, time, head_dim]`."""
        return tuple(split_heads(self.qkv(x), self.head_dim).split_with_sizes(self.get_head_counts(), dim=1))

    def splits(self) -> dict[str, str]:
        return {"qkv": "outputs, joined", "out": "inputs, cut"}


class CrossAttention(zoo.Attention):
    """Attention from the decoder's positions to the encoder's output.

    Args:
        scale: The factor on attention scores. Defaults to 1/√head_dim.
        dropout: Dropout on the attention weights. Defaults to `drop_rate`.
    """

    stepwise = True
    supports_graph_capture = True
    reads_encoder = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        bias: bool = True,
        qkv_bias: bool = True,
        drop_rate: float = 0.0,
        *,
        scale: Positive | None = None,
        dropout: Rate | None = None,
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.scale = scale or head_dim**-0.5
        self.dropout = drop_rate if dropout is None else dropout
        self.q = nn.Linear(emb_dim, n_heads * head_dim, bias=qkv_bias)
        self.kv = nn.Linear(emb_dim, 2 * n_heads * head_dim, bias=qkv_bias)
        self.out = nn.Linear(n_heads * head_dim, emb_dim, bias=bias)
        self.out_dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        q = split_heads(self.q(x), self.head_dim)
        heads = ctx.attend_encoder(self, q, self.project_kv, scale=self.scale, dropout=self.dropout)
        return self.out_dropout(self.out(merge_heads(heads)))

    def project_kv(self, encoder_output: Tensor) -> tuple[Tensor, Tensor]:  # [batch, source, emb_dim]
        """Return the keys and values, each `[batch, heads, source, head_dim]`."""
        k, v = split_heads(self.kv(encoder_output), self.head_dim).chunk(2, dim=1)
        return k, v


class PerHeadNorm(nn.ModuleList):
    """Applies a separate norm to each head of `[batch, heads, time, head_dim]`."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([norm(head) for norm, head in zip(self, x.unbind(1), strict=True)], dim=1)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """Convert `[batch, time, heads × head_dim]` to `[batch, heads, time, head_dim]`."""
    return x.view(*x.shape[:2], -1, head_dim).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Convert `[batch, heads, time, head_dim]` to `[batch, time, heads × head_dim]`."""
    return x.transpose(1, 2).flatten(2)


def _create_qk_norm(norm: zoo.Factory[zoo.Norm], mode: QKNorm, head_count: int, head_dim: int) -> nn.Module:
    if mode == "per_head":
        return PerHeadNorm(norm(emb_dim=head_dim, bias=False) for _ in range(head_count))
    return norm(emb_dim=head_count * head_dim if mode == "projection" else head_dim)
