"""Attention over the KV cache: stores the new keys and values, and reads each row's slot in place."""

import torch
from torch import Tensor

from zoo.kernels.attention_operands import ARGUMENT_COUNT, CACHED_LENGTH, AttentionConstants
from zoo.kernels.compiler import can_use_cpu_kernel, compile_kernel, launch_kernel
from zoo.kernels.decode_attention import emit_decode_attention
from zoo.kernels.vector_math import STORAGE_TYPES
lazy from zoo.kernels.prefill_attention import emit_prefill_attention

MIN_LANES = 4
MAX_DECODE_STEPS = 64  # Every decode step takes one kernel, so that a draft does not change a token's rounding.
MAX_PREFETCH_PARTS = 4
UNLIMITED = 2**40


def supports_fused_attention(q: Tensor, k: Tensor | None, v: Tensor | None) -> bool:
    """Return whether `compute_fused_attention` can take these `[batch, heads, time, channels]` tensors."""
    batch_size, head_count, time, key_dim = q.shape
    for tensor in (k, v):
        if tensor is None:
            continue
        if tensor.dtype is not q.dtype or tensor.stride(3) != 1 or head_count % tensor.shape[1]:
            return False
        if (tensor.shape[0], tensor.shape[2]) != (batch_size, time):
            return False
    if k is not None and (k.shape[3] != key_dim or (v is not None and v.shape[1] != k.shape[1])):
        return False
    has_supported_layout = q.dtype in STORAGE_TYPES and q.stride(3) == 1 and key_dim % MIN_LANES == 0
    return has_supported_layout and not torch.is_grad_enabled() and can_use_cpu_kernel(q)


def compute_fused_attention(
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
    """Append `k` and `v` to the caches, and return the attention output `[batch, heads, time, value_dim]`.

    Args:
        q: `[batch, heads, time, key_dim]`.
        k: `[batch, kv_heads, time, key_dim]`, or None if the cache already holds this step's keys.
        v: Like `k`, with any number of channels.
        key_cache: Contiguous `[slots, kv_heads, capacity, key_dim]`.
        value_cache: Like `key_cache`. If None, the values are the first `value_dim` channels of the keys.
        slot_mapping: int64 `[batch, 3]`: each row's slot, its cached length before this step, and the capacity.
        window: How many tokens a query sees, including its own.
        scale: The factor on the scores.
        softcap: Limits the scores to ±`softcap` with tanh.
        sinks: `[heads]`: one more logit for each head, which has no value.
        value_dim: Use only the first `value_dim` channels of `value_cache`.
        bias: Added to the scores. It broadcasts to `[batch, heads, time, keys]`, and is indexed by key position.
        ring_size: Limits the capacity in `slot_mapping`. Position p is stored at index `p % capacity`, so
            it must be at least `window + time - 1` once positions wrap around.
        causal: If false, every query sees exactly the cached tokens, as in cross-attention.
    """
    batch_size, head_count, time, key_dim = q.shape
    value_cache = key_cache if value_cache is None else value_cache
    constants = AttentionConstants(
        dtype=q.dtype,
        key_dim=key_dim,
        value_dim=value_dim or value_cache.shape[3],
        value_stride=value_cache.shape[3],
        scale=float(scale),
        softcap=softcap and float(softcap),
        stores_keys=k is not None,
        stores_values=v is not None,
        has_sinks=sinks is not None,
        has_bias=bias is not None,
        causal=causal,
    )
    if bias is not None:
        bias = bias.float().expand(batch_size, head_count, time, -1)
        bias = bias if bias.stride(3) == 1 else bias.contiguous()
    output = q.new_empty((batch_size, time, head_count, constants.value_dim), dtype=torch.float32)

    arguments: list[Tensor | int] = [key_cache, value_cache, slot_mapping, output]
    arguments.append(0 if sinks is None else sinks.float().contiguous())
    arguments += [batch_size, head_count, key_cache.shape[1], time, window or UNLIMITED, ring_size or UNLIMITED]
    for tensor in (q, k, v, bias):
        arguments += [0, 0, 0, 0] if tensor is None else [tensor, *tensor.stride()[:3]]
    is_plain_prefill = time > MAX_DECODE_STEPS and q.dtype is torch.float32 and causal and bias is None
    may_wrap_around = is_plain_prefill and int(slot_mapping[:, CACHED_LENGTH].max()) + time > key_cache.shape[2]
    if is_plain_prefill and not may_wrap_around:
        kernel = compile_kernel(emit_prefill_attention, ARGUMENT_COUNT, constants=constants)
    else:
        part_count = min(head_count // key_cache.shape[1] * time, MAX_PREFETCH_PARTS)
        kernel = compile_kernel(
            emit_decode_attention, ARGUMENT_COUNT, constants=constants, prefetch_part_count=part_count
        )
    launch_kernel(kernel, *arguments)
    output = output.transpose(1, 2)
    return output if q.dtype is torch.float32 else output.to(q.dtype)
