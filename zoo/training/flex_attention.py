"""FlexAttention for packed documents and sliding windows. It skips masked tiles, and builds no dense mask."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from zoo.model.attention import AttentionOptions
from zoo.model.context import Context

TILE_SIZE = 128
SUPPORTED_HEAD_DIMS = (16, 32, 64, 128, 256)


def compute_flex_attention(ctx: Context, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor | None:
    """Return masked attention, or None to leave it to `scaled_dot_product_attention`.

    This is a `MaskedAttentionBackend`. FlexAttention is a fused kernel only inside `torch.compile`.
    """
    has_supported_shapes = (
        q.shape[2] % TILE_SIZE == 0 and q.shape[-1] in SUPPORTED_HEAD_DIMS and v.shape[-1] in SUPPORTED_HEAD_DIMS
    )
    has_supported_options = not options.dropout and options.sinks is None and ctx.real is None
    if not (torch.compiler.is_compiling() and has_supported_shapes and has_supported_options):
        return None
    softcap = options.softcap

    def cap_score(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    memo_key = ("block_mask", options.window)
    if memo_key not in ctx.memo:
        ctx.memo[memo_key] = build_block_mask(ctx, options.window)
    # A norm under autocast returns float32 queries and keys, and the kernel requires one dtype.
    output = flex_attention(
        q.to(v.dtype),
        k.to(v.dtype),
        v,
        score_mod=cap_score,
        block_mask=ctx.memo[memo_key],
        scale=options.scale,
        enable_gqa=k.shape[1] != q.shape[1],
    )
    assert isinstance(output, Tensor)
    return output


def build_block_mask(ctx: Context, window: int | None) -> BlockMask:
    """Return the equivalent of `ctx.mask` for rows without padding, restricted to the sliding `window`."""
    row_count, time = ctx.positions.shape
    positions = ctx.positions
    documents = ctx.documents
    is_causal = ctx.causal

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = key <= query if is_causal else key >= 0
        if documents is not None:
            visible = visible & (documents[row, query] == documents[row, key])
        if window is not None:
            visible = visible & ((positions[row, query] - positions[row, key]).abs() < window)
        return visible

    return create_block_mask(is_visible, row_count, None, time, time, positions.device, BLOCK_SIZE=TILE_SIZE)
