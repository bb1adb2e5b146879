"""The Triton kernels give what the CPU kernels give. With TRITON_INTERPRET=1, this runs without a GPU."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import zoo
from support import assert_close
from support.decoding import create_random_logits
from zoo.kernels import sampling
from zoo.kernels.attention import compute_fused_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("there is no GPU", allow_module_level=True)

from zoo.kernels import cuda_sampling  # noqa: E402
from zoo.kernels.cuda_attention import compute_cuda_attention  # noqa: E402
from zoo.kernels.cuda_quantized_gemm import compute_cuda_quantized_gemm  # noqa: E402


def copy_to_device(value):
    return value.to(DEVICE, copy=True) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("vocab_size", [17, 9001])
def test_sampling_matches_the_cpu(vocab_size):
    logits = create_random_logits(vocab_size, row_count=6)
    seeds = torch.randint(2**62, (6,))
    top_p = torch.tensor([0.0, 0.1, 0.5, 0.8, 0.9, 0.99])
    ties = logits.round()
    assert torch.equal(cuda_sampling.select_argmax(ties.to(DEVICE), None).cpu(), ties.argmax(-1))
    sampled_ids = cuda_sampling.select_argmax(logits.to(DEVICE), seeds.to(DEVICE))
    assert torch.equal(sampled_ids.cpu(), sampling.sample_gumbel(logits, seeds))
    truncated = cuda_sampling.apply_top_p(copy_to_device(logits), top_p.to(DEVICE)).cpu()
    assert (truncated != sampling.apply_top_p(logits, top_p)).sum(-1).max() <= 1  # Rounding may move the cutoff.


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_attention_matches_the_cpu(seed):
    rng = random.Random(seed)
    mode = ["plain", "latent", "shared", "cross", "ring", "plain"][seed % 6]
    dtype = torch.bfloat16 if DEVICE == "cuda" and seed % 4 == 3 else torch.float32
    time, kv_heads, group_size = rng.choice([1, 5, 16]), rng.randint(1, 2), rng.choice([1, 3])
    key_dim = rng.choice([8, 48, 128])
    capacity = 90 if mode == "ring" else rng.choice([70, 1100])
    max_length = 300 if mode == "ring" else capacity - time
    heads = kv_heads * group_size
    q, k, v = (torch.randn(2, time, count, key_dim).transpose(1, 2).to(dtype) for count in (heads, kv_heads, kv_heads))
    key_cache, value_cache = torch.randn(2, 3, kv_heads, capacity, key_dim).to(dtype)
    slot_mapping = torch.tensor([[2, rng.randint(1, max_length), capacity], [0, rng.randint(1, 9), capacity]])
    options = {
        "window": 26 if mode == "ring" else rng.choice([None, None, 18]),
        "scale": key_dim**-0.5,
        "softcap": rng.choice([None, 2.0]),
        "sinks": rng.choice([None, torch.randn(heads)]),
        "bias": rng.choice([None, torch.randn(1, heads, time, max_length + time)]),
    }
    if mode == "latent":
        v = value_cache = None
        options["value_dim"] = key_dim // 2
    elif mode in ("shared", "cross"):
        k = v = None
        options |= {"causal": False, "window": None} if mode == "cross" else {}
    tensors = [q, k, v, key_cache, value_cache, slot_mapping]

    device_tensors = [copy_to_device(tensor) for tensor in tensors]
    actual = compute_cuda_attention(*device_tensors, **{name: copy_to_device(value) for name, value in options.items()})
    assert_close(actual.cpu(), compute_fused_attention(*tensors, **options), 1e-4 if dtype is torch.float32 else 0.04)
    for device_cache, cache in zip(device_tensors[3:5], tensors[3:5], strict=True):
        assert cache is None or torch.equal(device_cache.cpu(), cache)


@pytest.mark.parametrize(("bits", "symmetric"), [(8, False), (4, False), (2, False), (8, True), (4, True)])
@pytest.mark.parametrize(("row_count", "in_features", "out_features"), [(1, 600, 40), (70, 64, 33)])
def test_quantized_gemm_matches_the_dequantized_weight(bits, symmetric, row_count, in_features, out_features):
    if symmetric:
        in_features -= in_features % 64
        high = 2 ** (bits - 1)
        codes = torch.randint(-high, high, (out_features, in_features))
        packed = zoo.Packed.from_blocks(codes, torch.randn(out_features, in_features // 32).half() / high, bits)
    else:
        packed = zoo.Packed.nearest(torch.randn(out_features, in_features), bits)
    x = torch.randn(1, row_count, in_features)
    bias = torch.randn(out_features)
    tensors = (x.to(DEVICE), packed.words.to(DEVICE), bias.to(DEVICE))
    actual = compute_cuda_quantized_gemm(*tensors, out_features, bits, symmetric)
    assert_close(actual.cpu(), F.linear(x, packed.dequantize_rows(), bias), atol=1e-3)
