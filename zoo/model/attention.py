"""Scaled dot-product attention in plain PyTorch, which defines the result of every faster backend."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooError


class AttentionOptions(NamedTuple):
    """The arguments of `Context.attend` that affect the attention weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    dropout: float = 0.0


class KeysAndValues(NamedTuple):
    """What queries attend to: `[batch, kv_heads, keys, channels]` each."""

    keys: Tensor
    values: Tensor
    positions: Tensor | None = None  # [batch, keys]; None means `Context.key_positions`


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions, *, is_causal: bool = False
) -> Tensor:
    """Return softmax(q·k × scale + mask)·v, of shape `[batch, heads, time, value_dim]`.

    `mask` is either boolean or an additive bias, and must already include `options.window`.
    """
    if options.softcap is None and options.sinks is None:
        is_grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, options.dropout, is_causal, scale=options.scale, enable_gqa=is_grouped
        )
    weights = compute_attention_weights(q, k, mask, options, is_causal=is_causal)
    weights = F.dropout(weights, options.dropout).to(v.dtype)
    return _multiply_grouped(weights, v)


def compute_attention_weights(
    q: Tensor, k: Tensor, mask: Tensor | None, options: AttentionOptions, *, is_causal: bool = False
) -> Tensor:
    """Return the float32 attention weights, `[batch, heads, time, keys]`. With sinks, a row sums to less than 1."""
    scores = _multiply_grouped(q * options.scale, k.mT).float()
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if options.sinks is None:
        return scores.softmax(-1)
    sink_scores = options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]


def validate_kv_arguments(k: Tensor | None, v: Tensor | None, value_dim: int | None, kv_layer: int | None) -> None:
    """Raise `ZooError` unless these arguments of `Context.attend` name exactly one source of keys and values."""
    if kv_layer is not None:
        if k is not None or v is not None or value_dim is not None:
            raise ZooError(f"ctx.attend with kv_layer={kv_layer} requires k, v and value_dim to be None.")
    elif k is None:
        raise ZooError("ctx.attend requires k, or kv_layer to read another layer's keys and values.")
    elif (v is None) == (value_dim is None):
        raise ZooError("ctx.attend requires exactly one of v and value_dim.")
    elif value_dim is not None and not 0 < value_dim <= k.shape[-1]:
        raise ZooError(f"ctx.attend requires value_dim between 1 and k's width {k.shape[-1]}, got {value_dim}.")


def _multiply_grouped(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Multiply each query head's matrix by its key-value head's, without repeating the key-value heads."""
    batch, head_count, time, inner_dim = per_head.shape
    grouped = per_head.reshape(batch, per_kv_head.shape[1], -1, inner_dim)
    return (grouped @ per_kv_head).view(batch, head_count, time, -1)
