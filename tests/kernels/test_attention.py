import random

import pytest
import torch

from support import assert_close
from zoo.kernels.attention import compute_fused_attention

SLOTS = [2, 0]
CAPACITY = 200


def compute_reference(q, k, v, *, window=None, softcap=None, sinks=None, bias=None, causal=True):
    """Attention of one row's last queries `[heads, time, dim]` over its whole history."""
    k, v = (tensor.float().repeat_interleave(len(q) // len(tensor), 0) for tensor in (k, v))
    scores = q.float() @ k.mT * 0.3
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias[..., : k.shape[1]]
    distances = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
    if causal:
        scores = scores.masked_fill((distances < 0) | (distances >= (window or CAPACITY)), -torch.inf)
    if sinks is None:
        return scores.softmax(-1) @ v
    return torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1).softmax(-1)[..., :-1] @ v


def create_slot_mapping(cached_lengths):
    return torch.tensor([[slot, length, CAPACITY] for slot, length in zip(SLOTS, cached_lengths, strict=True)])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("step_counts", [(1, 2, 9, 20), (65, 77, 131)], ids=["decode", "prefill"])
def test_cached_attention_matches_torch(step_counts, seed):
    rng = random.Random(seed)
    time = rng.choice(step_counts)
    kv_head_count = rng.randint(1, 3)
    head_count = kv_head_count * rng.randint(1, 3)
    key_dim, value_dim = rng.choice([(16, 16), (48, 48), (8, 8), (12, 20)])
    dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16])
    cached_lengths = [rng.randint(0, 69) for _ in SLOTS]
    options = {
        "window": rng.choice([None, 1, 18, 55]),
        "softcap": rng.choice([None, 2.0]),
        "sinks": rng.choice([None, torch.randn(head_count) * 3]),
        "bias": rng.choice([None, None, None, torch.randn(head_count, time, CAPACITY)]),
    }
    q = (torch.randn(2, time, head_count, key_dim) * 3).to(dtype).transpose(1, 2)
    k, v = (torch.randn(2, time, kv_head_count, dim).to(dtype).transpose(1, 2) for dim in (key_dim, value_dim))
    keys, values = (torch.randn(3, kv_head_count, CAPACITY, dim).to(dtype) for dim in (key_dim, value_dim))

    output = compute_fused_attention(q, k, v, keys, values, create_slot_mapping(cached_lengths), scale=0.3, **options)

    for row, (slot, start) in enumerate(zip(SLOTS, cached_lengths, strict=True)):
        end = start + time
        assert torch.equal(keys[slot, :, start:end], k[row])
        assert torch.equal(values[slot, :, start:end], v[row])
        expected = compute_reference(q[row], keys[slot, :, :end], values[slot, :, :end], **options)
        assert_close(output[row].float(), expected, atol=1e-4 if dtype is torch.float32 else 0.02)


def test_ring_buffer_gives_the_window_of_the_whole_history():
    q, k, v = torch.randn(3, 2, 2, 30, 16)
    keys, values = torch.zeros(2, 3, 2, 7, 16)
    outputs = []
    for start in range(0, 30, 3):
        step = [tensor[:, :, start : start + 3] for tensor in (q, k, v)]
        slot_mapping = create_slot_mapping([start, start])
        outputs.append(compute_fused_attention(*step, keys, values, slot_mapping, window=5, scale=0.3, ring_size=7))
    assert_close(torch.cat(outputs, 2)[1], compute_reference(q[1], k[1], v[1], window=5))


def test_long_step_can_wrap_around_a_ring_buffer():
    q, k, v = torch.randn(3, 2, 2, 140, 16)
    keys, values = torch.zeros(2, 3, 2, 90, 16)
    for start in (0, 70):
        step = [tensor[:, :, start : start + 70] for tensor in (q, k, v)]
        slot_mapping = create_slot_mapping([start, start])
        output = compute_fused_attention(*step, keys, values, slot_mapping, window=20, scale=0.3, ring_size=90)
    assert_close(output[1], compute_reference(q[1], k[1], v[1], window=20)[:, 70:])


@pytest.mark.parametrize("time", [5, 70])
def test_values_can_be_the_leading_channels_of_the_keys(time):
    q = torch.randn(2, 4, time, 24)
    k = torch.randn(2, 1, time, 24)
    keys = torch.zeros(3, 1, CAPACITY, 24)
    output = compute_fused_attention(q, k, None, keys, None, create_slot_mapping([0, 0]), scale=0.3, value_dim=16)
    assert_close(output[0], compute_reference(q[0], k[0], k[0, ..., :16]))


def test_cross_attention_reads_exactly_the_cached_tokens():
    q = torch.randn(2, 2, 3, 16)
    keys, values = torch.randn(2, 3, 2, CAPACITY, 16)
    output = compute_fused_attention(q, None, None, keys, values, create_slot_mapping([9, 21]), scale=0.3, causal=False)
    assert_close(output[1], compute_reference(q[1], keys[0, :, :21], values[0, :, :21], causal=False))
