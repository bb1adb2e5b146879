"""Subclasses of multi-head attention, each of which overrides one step of it."""

from typing import Literal, TypedDict

import torch
from torch import Tensor, nn

import zoo
from zoo_plugins.layers.attentions import MultiHeadAttention, QKNorm, split_heads
from zoo_plugins.options import Count, Index, Positive, Rate

FIRST_VALUES = "first_layer_values"


class MultiHeadOptions(TypedDict):
    """The options of `MultiHeadAttention` that each subclass accepts and passes on."""

    n_kv_heads: int | None
    window: int | None
    qk_norm: QKNorm
    scale: float | None
    out_bias: bool | None
    dropout: float | None


class GatedAttention(MultiHeadAttention):
    """Multi-head attention whose output is multiplied by a sigmoid gate computed from its input.

    Args:
        gate: "channel" has one gate per output channel (Qwen3.5), and "head" has one per head (LFM3).
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm],
        bias: bool,
        qkv_bias: bool,
        drop_rate: float,
        *,
        gate: Literal["channel", "head"] = "channel",
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        options = MultiHeadOptions(
            n_kv_heads=n_kv_heads, window=window, qk_norm=qk_norm, scale=scale, out_bias=out_bias, dropout=dropout
        )
        super().__init__(emb_dim, n_heads, head_dim, norm, bias, qkv_bias, drop_rate, **options)
        per_channel = gate == "channel"
        self.gate_width = head_dim if per_channel else 1
        self.gate = nn.Linear(emb_dim, n_heads * self.gate_width, bias=qkv_bias and per_channel)

    def compute_heads(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        return super().compute_heads(x, ctx) * split_heads(self.gate(x), self.gate_width).sigmoid()


class SinkAttention(MultiHeadAttention):
    """Multi-head attention with one learned logit per head that joins the softmax and has no value (gpt-oss)."""

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm],
        bias: bool,
        qkv_bias: bool,
        drop_rate: float,
        *,
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        options = MultiHeadOptions(
            n_kv_heads=n_kv_heads, window=window, qk_norm=qk_norm, scale=scale, out_bias=out_bias, dropout=dropout
        )
        super().__init__(emb_dim, n_heads, head_dim, norm, bias, qkv_bias, drop_rate, **options)
        self.sinks = nn.Parameter(torch.zeros(n_heads))


class ValueNormAttention(MultiHeadAttention):
    """Multi-head attention that normalizes each value head (Gemma 4).

    Args:
        value_norm: The norm on the values.
        keys_as_values: Whether the key projection also gives the values, so that `qkv` holds only q and k.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm],
        bias: bool,
        qkv_bias: bool,
        drop_rate: float,
        *,
        value_norm: zoo.Factory[zoo.Norm] = "rmsnorm_weightless",  # type: ignore[assignment]
        keys_as_values: bool = False,
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        self.keys_as_values = keys_as_values  # The base constructor reads it through get_head_counts.
        options = MultiHeadOptions(
            n_kv_heads=n_kv_heads, window=window, qk_norm=qk_norm, scale=scale, out_bias=out_bias, dropout=dropout
        )
        super().__init__(emb_dim, n_heads, head_dim, norm, bias, qkv_bias, drop_rate, **options)
        self.value_norm = value_norm(emb_dim=head_dim)

    def get_head_counts(self) -> list[int]:
        head_counts = super().get_head_counts()
        return head_counts[:2] if self.keys_as_values else head_counts

    def project_qkv(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, ...]:
        projections = super().project_qkv(x, ctx)
        return projections[0], projections[1], self.value_norm(projections[-1])


class ValueMixAttention(MultiHeadAttention):
    """Multi-head attention that mixes other vectors into its values, with learned weights that start at 0.5.

    Args:
        residual: Whether to mix in the values of the first layer that has this option (value residual learning).
        embedding: Whether to add a learned vector for each token id (value embeddings).
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm],
        bias: bool,
        qkv_bias: bool,
        drop_rate: float,
        vocab_size: int,
        *,
        residual: bool = True,
        embedding: bool = False,
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        options = MultiHeadOptions(
            n_kv_heads=n_kv_heads, window=window, qk_norm=qk_norm, scale=scale, out_bias=out_bias, dropout=dropout
        )
        super().__init__(emb_dim, n_heads, head_dim, norm, bias, qkv_bias, drop_rate, **options)
        self.residual_weight = nn.Parameter(torch.full((1,), 0.5)) if residual else None
        self.value_embedding = nn.Embedding(vocab_size, self.n_kv_heads * head_dim) if embedding else None
        if embedding:
            self.embedding_weight = nn.Parameter(torch.full((1,), 0.5))

    def project_qkv(self, x: Tensor, ctx: zoo.Context) -> tuple[Tensor, ...]:
        q, k, v = super().project_qkv(x, ctx)
        if self.residual_weight is not None:
            first_values = ctx.get_shared(FIRST_VALUES)
            if first_values is None:
                first_values = v
                ctx.set_shared(FIRST_VALUES, v)
            v = v + self.residual_weight * (first_values - v)
        if self.value_embedding is not None:
            v = v + self.embedding_weight * split_heads(self.value_embedding(ctx.input_ids), self.head_dim)
        return q, k, v.to(q.dtype)  # Under autocast, the float32 mixing weights promote `v`.


class SharedKVAttention(MultiHeadAttention):
    """Attention that reuses the keys and values of an earlier layer, and so has no KV cache (Gemma 4, YOCO).

    Args:
        kv_layer: The index of the source layer. That layer and those before it compute their own keys and values.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        norm: zoo.Factory[zoo.Norm],
        bias: bool,
        qkv_bias: bool,
        drop_rate: float,
        layer: int,
        *,
        kv_layer: Index = 0,
        n_kv_heads: Count | None = None,
        window: Count | None = None,
        qk_norm: QKNorm = False,
        scale: Positive | None = None,
        out_bias: bool | None = None,
        dropout: Rate | None = None,
    ) -> None:
        if qk_norm not in (True, False):
            raise ValueError(f"qk_norm must be true or false with shared keys, got {qk_norm!r}.")
        self.kv_layer = kv_layer if layer > kv_layer else None  # The base constructor reads it, too.
        options = MultiHeadOptions(
            n_kv_heads=n_kv_heads, window=window, qk_norm=qk_norm, scale=scale, out_bias=out_bias, dropout=dropout
        )
        super().__init__(emb_dim, n_heads, head_dim, norm, bias, qkv_bias, drop_rate, **options)
        if qk_norm and self.kv_layer is not None:
            del self.k_norm

    def get_head_counts(self) -> list[int]:
        return super().get_head_counts() if self.kv_layer is None else [self.n_heads]

    def adopt(self, old: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.kv_layer is None:
            return old
        query_rows = {name: old[name][: self.qkv.out_features] for name in ("qkv.weight", "qkv.bias") if name in old}
        return old | query_rows

    def compute_heads(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        if self.kv_layer is None:
            return super().compute_heads(x, ctx)
        (q,) = self.project_qkv(x, ctx)
        if self.qk_norm:
            q = self.q_norm(q)
        return ctx.attend(
            self, q, None, None, window=self.window, scale=self.scale, dropout=self.dropout, kv_layer=self.kv_layer
        )
