"""Attention where the KV cache has no kernel for it, or there is no cache: builds the cheapest mask that is correct."""

import torch
from torch import Tensor

from zoo.interfaces.modules import Part
from zoo.model.attention import AttentionOptions, KeysAndValues, compute_attention, compute_attention_weights
from zoo.model.masks import compute_distances, compute_ring_mask, has_plain_rows
lazy from zoo.model.context import Context


def compute_masked_attention(
    ctx: Context, owner: Part, q: Tensor, tensors: KeysAndValues, options: AttentionOptions, bias: Tensor | None
) -> Tensor:
    """Return the self-attention output for the pass `ctx`. `bias` is the position part's, for these keys."""
    k, v, key_positions = tensors
    time = q.shape[2]
    window = options.window
    if window is not None and key_positions is None and window >= k.shape[2]:
        window = None

    # PyTorch's fused causal mask starts at the first key, so it is correct only if no key is cached.
    is_uncached = ctx.cache is None or (key_positions is None and k.shape[2] == time)
    if is_uncached and has_plain_rows(ctx.real, ctx.documents) and window is None and bias is None:
        return compute_traced_attention(ctx, owner, q, k, v, None, options, is_causal=ctx.causal and time > 1)

    if ctx.attention_backend is not None and ctx.cache is None and ctx.recording is None and bias is None:
        output = ctx.attention_backend(ctx, q, k, v, options)
        if output is not None:
            return output

    if key_positions is not None:
        assert window is not None
        mask = compute_ring_mask(ctx.positions, key_positions, window, ctx.real)
    else:
        mask = ctx.mask if window is None else _get_window_mask(ctx, window)
    if bias is not None:
        mask = torch.where(mask, bias.to(q.dtype), -torch.inf)
    return compute_traced_attention(ctx, owner, q, k, v, mask, options)


def compute_traced_attention(
    ctx: Context,
    owner: Part,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: AttentionOptions,
    *,
    is_causal: bool = False,
) -> Tensor:
    """Return `compute_attention`'s result, and record the weights if `ctx` belongs to a trace."""
    if ctx.recording is not None:
        weights = compute_attention_weights(q, k, mask, options, is_causal=is_causal)
        ctx.recording.patterns.append((owner, weights.to(q.dtype)))
    return compute_attention(q, k, v, mask, options, is_causal=is_causal)


def _get_window_mask(ctx: Context, window: int) -> Tensor:
    key = f"window_mask_{window}"
    if key not in ctx.memo:
        ctx.memo[key] = ctx.mask & (compute_distances(ctx.positions, ctx.key_positions).abs() < window)
    return ctx.memo[key]
