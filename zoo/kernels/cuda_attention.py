"""Attention over the KV cache on a GPU: stores the new keys and values, and reads each row's slot up to its length.

One program handles one KV head of one row for a tile of its queries. With few rows and a long cache, the keys are also
split among programs, and a second kernel combines their partial results.
"""

# mypy: disable-error-code="no-untyped-def, import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.cuda_target import can_use_cuda_kernel, register_operator

MAX_NEW_TOKENS = 16  # A longer pass is prefill, for which torch's own attention is fast.
MAX_CHANNELS = 256
QUERY_TILE = 16  # The smallest operand of `tl.dot`.
KEYS_PER_SPLIT = 512
TARGET_PROGRAM_COUNT = 256
UNLIMITED = 2**30


def supports_cuda_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    *_: object,
    **__: object,
) -> bool:
    """Return whether `compute_cuda_attention` can take these arguments."""
    tensors = [tensor for tensor in (q, k, v, key_cache, value_cache) if tensor is not None]
    return (
        q.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and all(t.dtype is q.dtype and t.stride(3) == 1 and t.shape[3] <= MAX_CHANNELS for t in tensors)
        and all((t.shape[0], t.shape[2]) == (q.shape[0], q.shape[2]) for t in (k, v) if t is not None)
        and (value_cache is None or value_cache.shape[1] == key_cache.shape[1])
        and q.shape[2] <= MAX_NEW_TOKENS
        and q.shape[3] == key_cache.shape[3]
        and q.shape[1] % key_cache.shape[1] == 0
        and can_use_cuda_kernel(q)
    )


def compute_cuda_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    window: int | None = None,
    scale: float = 1.0,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    bias: Tensor | None = None,
    ring_size: int | None = None,
    causal: bool = True,
) -> Tensor:
    """Do what `zoo.kernels.attention.compute_fused_attention` does. The cache's own shape stands for `ring_size`."""
    value_dim = value_dim or (key_cache if value_cache is None else value_cache).shape[3]
    tensors = (q, k, v, key_cache, value_cache, slot_mapping, sinks, bias)
    return _attend(*tensors, window or UNLIMITED, scale, softcap or 0.0, value_dim, causal).transpose(1, 2)


def _launch_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    window: int,
    scale: float,
    softcap: float,
    value_dim: int,
    causal: bool,
) -> Tensor:
    """Return `[batch, time, heads, value_dim]`."""
    batch_size, head_count, time, key_dim = q.shape
    _, kv_head_count, capacity, _ = key_cache.shape
    values = key_cache if value_cache is None else value_cache
    group_size = head_count // kv_head_count
    tile_count = triton.cdiv(group_size * time, QUERY_TILE)
    program_count = batch_size * kv_head_count * tile_count
    split_count = max(min(triton.cdiv(min(capacity, window), KEYS_PER_SPLIT), TARGET_PROGRAM_COUNT // program_count), 1)
    key_block, value_block = (max(triton.next_power_of_2(width), 16) for width in (key_dim, value_dim))

    output = q.new_empty((batch_size, time, head_count, value_dim))
    partial_outputs = partial_logsums = None
    if split_count > 1:
        partial_outputs = q.new_empty((batch_size, time, head_count, split_count, value_dim), dtype=torch.float32)
        partial_logsums = q.new_empty((batch_size, time, head_count, split_count), dtype=torch.float32)
    if bias is not None:
        bias = bias.expand(batch_size, head_count, time, -1)
    strides = [stride for tensor in (q, k, v) for stride in ((0, 0, 0) if tensor is None else tensor.stride()[:3])]

    _attention_kernel[batch_size * kv_head_count, tile_count, split_count](
        q,
        k,
        v,
        key_cache,
        values,
        slot_mapping.contiguous(),
        None if sinks is None else sinks.contiguous(),
        bias,
        output,
        partial_outputs,
        partial_logsums,
        *strides,
        *((0, 0, 0, 0) if bias is None else bias.stride()),
        capacity,
        time,
        window,
        scale,
        softcap=softcap,
        causal=causal,
        kv_head_count=kv_head_count,
        group_size=group_size,
        key_dim=key_dim,
        value_dim=value_dim,
        value_stride=values.shape[3],
        key_block=key_block,
        value_block=value_block,
        token_block=max(min(2**14 // (max(key_block, value_block) * q.itemsize), 128), 16),
        tile_size=QUERY_TILE,
        max_new_tokens=MAX_NEW_TOKENS,
    )
    if split_count > 1:
        split_block = triton.next_power_of_2(split_count)
        _combine_kernel[(batch_size * time * head_count,)](
            partial_outputs, partial_logsums, output, split_count, split_block, value_dim, value_block
        )
    return output


def _infer_output(q: Tensor, *arguments: object) -> Tensor:
    *_, value_dim, _ = arguments
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], value_dim))  # type: ignore[arg-type]


_attend = register_operator("attend", _launch_attention, _infer_output, ("key_cache", "value_cache"))


@triton.jit
def _accumulate_block(
    queries,
    keys,
    values,
    key_positions,
    is_key,
    query_positions,
    is_query,
    bias_rows,
    bias_stride,
    window,
    scale,
    max_scores,
    totals,
    accumulator,
    softcap: tl.constexpr,
    causal: tl.constexpr,
):
    """Add a block of keys to the running softmax."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    if softcap != 0.0:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
    is_visible = is_query[:, None] & is_key[None, :]
    if causal:
        distances = query_positions[:, None] - key_positions[None, :]
        is_visible &= (distances >= 0) & (distances < window)
    if bias_rows is not None:
        scores += tl.load(bias_rows[:, None] + key_positions[None, :] * bias_stride, mask=is_visible, other=0.0)
    scores = tl.where(is_visible, scores, float("-inf"))
    new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
    weights = tl.exp(scores - new_max_scores[:, None])
    rescale = tl.exp(max_scores - new_max_scores)
    accumulator = accumulator * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return new_max_scores, totals * rescale + tl.sum(weights, 1), accumulator


@triton.jit(do_not_specialize=["time", "window", "capacity", "bias_row", "bias_head", "bias_time"])
def _attention_kernel(
    q,
    k,
    v,
    key_cache,
    value_cache,
    slot_mapping,
    sinks,
    bias,
    output,
    partial_outputs,
    partial_logsums,
    q_row,
    q_head,
    q_time,
    k_row,
    k_head,
    k_time,
    v_row,
    v_head,
    v_time,
    bias_row,
    bias_head,
    bias_time,
    bias_key,
    capacity,
    time,
    window,
    scale,
    softcap: tl.constexpr,
    causal: tl.constexpr,
    kv_head_count: tl.constexpr,
    group_size: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    value_stride: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    token_block: tl.constexpr,
    tile_size: tl.constexpr,
    max_new_tokens: tl.constexpr,
):
    row = tl.program_id(0) // kv_head_count
    kv_head = tl.program_id(0) % kv_head_count
    split = tl.program_id(2)
    split_count = tl.num_programs(2)
    first_token = (tl.load(slot_mapping + row * 3) * kv_head_count + kv_head) * capacity
    key_cache += first_token * key_dim
    value_cache += first_token * value_stride
    cached_length = tl.load(slot_mapping + row * 3 + 1).to(tl.int32)

    query_indices = tl.program_id(1) * tile_size + tl.arange(0, tile_size)
    heads = kv_head * group_size + query_indices % group_size
    times = query_indices // group_size
    is_query = times < time
    query_positions = cached_length + times
    key_channels = tl.arange(0, key_block)[None, :]
    value_channels = tl.arange(0, value_block)[None, :]
    query_rows = q + row * q_row + heads * q_head + times * q_time
    queries = tl.load(query_rows[:, None] + key_channels, mask=is_query[:, None] & (key_channels < key_dim), other=0.0)
    bias_rows = None
    if bias is not None:
        bias_rows = bias + row * bias_row + heads * bias_head + times * bias_time

    max_scores = tl.full((tile_size,), -1e30, tl.float32)  # Finite, so that a block without visible keys gives no NaN.
    totals = tl.zeros((tile_size,), tl.float32)
    accumulator = tl.zeros((tile_size, value_block), tl.float32)
    if sinks is not None:
        max_scores = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), max_scores)
        totals += (split == 0).to(tl.float32)

    # This step's own keys come from `k`, because another program may not have stored them yet.
    start = 0
    stop = cached_length
    if causal:
        start = tl.maximum(cached_length + 1 - window, 0)
        if k is None:
            stop += time
    keys_per_split = tl.cdiv(tl.cdiv(stop - start, split_count), token_block) * token_block
    split_stop = tl.minimum(start + (split + 1) * keys_per_split, stop)
    for block_start in range(start + split * keys_per_split, split_stop, token_block):
        positions = block_start + tl.arange(0, token_block)
        is_key = positions < split_stop
        columns = (positions % capacity)[:, None]
        key_mask = is_key[:, None] & (key_channels < key_dim)
        value_mask = is_key[:, None] & (value_channels < value_dim)
        keys = tl.load(key_cache + columns * key_dim + key_channels, mask=key_mask, other=0.0)
        values = tl.load(value_cache + columns * value_stride + value_channels, mask=value_mask, other=0.0)
        max_scores, totals, accumulator = _accumulate_block(
            queries, keys, values, positions, is_key, query_positions, is_query, bias_rows, bias_key, window, scale,
            max_scores, totals, accumulator, softcap, causal,
        )  # fmt: skip

    if k is not None:
        new_times = tl.arange(0, max_new_tokens)
        is_new = new_times < tl.where(split == 0, time, 0)
        new_key_mask = is_new[:, None] & (key_channels < key_dim)
        new_value_mask = is_new[:, None] & (value_channels < value_dim)
        new_key_rows = (k + row * k_row + kv_head * k_head + new_times * k_time)[:, None]
        new_keys = tl.load(new_key_rows + key_channels, mask=new_key_mask, other=0.0)
        new_positions = cached_length + new_times
        new_columns = (new_positions % capacity)[:, None]
        is_writer = tl.program_id(1) + tl.zeros((1, 1), tl.int32) == 0  # Each tile of queries has the same keys.
        tl.store(key_cache + new_columns * key_dim + key_channels, new_keys, mask=new_key_mask & is_writer)
        if v is None:
            new_values = tl.load(new_key_rows + value_channels, mask=new_value_mask, other=0.0)
        else:
            new_value_rows = (v + row * v_row + kv_head * v_head + new_times * v_time)[:, None]
            new_values = tl.load(new_value_rows + value_channels, mask=new_value_mask, other=0.0)
            new_value_pointers = value_cache + new_columns * value_stride + value_channels
            tl.store(new_value_pointers, new_values, mask=new_value_mask & is_writer)
        max_scores, totals, accumulator = _accumulate_block(
            queries, new_keys, new_values, new_positions, is_new, query_positions, is_query, bias_rows, bias_key,
            window, scale, max_scores, totals, accumulator, softcap, causal,
        )  # fmt: skip

    totals = tl.maximum(totals, 1e-30)
    results = accumulator / totals[:, None]
    output_rows = (row * time + times) * (kv_head_count * group_size) + heads
    output_mask = is_query[:, None] & (value_channels < value_dim)
    if partial_outputs is None:
        tl.store(output + output_rows[:, None] * value_dim + value_channels, results, mask=output_mask)
    else:
        partial_rows = output_rows * split_count + split
        tl.store(partial_outputs + partial_rows[:, None] * value_dim + value_channels, results, mask=output_mask)
        tl.store(partial_logsums + partial_rows, max_scores + tl.log(totals), mask=is_query)


@triton.jit
def _combine_kernel(
    partial_outputs,
    partial_logsums,
    output,
    split_count,
    split_block: tl.constexpr,
    value_dim: tl.constexpr,
    value_block: tl.constexpr,
):
    """Average the splits' outputs, weighted by their shares of the softmax."""
    splits = tl.arange(0, split_block)
    channels = tl.arange(0, value_block)
    partial_rows = tl.program_id(0) * split_count + splits
    logsums = tl.load(partial_logsums + partial_rows, mask=splits < split_count, other=float("-inf"))
    weights = tl.exp(logsums - tl.max(logsums))
    mask = (splits < split_count)[:, None] & (channels < value_dim)[None, :]
    results = tl.load(partial_outputs + partial_rows[:, None] * value_dim + channels[None, :], mask=mask, other=0.0)
    combined = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + tl.program_id(0) * value_dim + channels, combined, mask=channels < value_dim)
