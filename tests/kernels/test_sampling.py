"""The CPU sampling kernels give what their definitions in tensor operations give."""

import pytest
import scipy.stats
import torch

from support.decoding import PlainPyTorchMode, create_random_logits
from zoo.kernels.sampling import apply_top_p, compute_gumbel_noise, sample_gumbel, select_argmax

VOCAB_SIZES = [16, 17, 255, 5003]


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_argmax_takes_the_first_of_equal_logits(vocab_size):
    logits = create_random_logits(vocab_size).round()
    assert torch.equal(select_argmax(logits), logits.argmax(-1))


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_gumbel_kernel_matches_tensor_operations(vocab_size):
    logits = create_random_logits(vocab_size)
    seeds = torch.randint(2**62, (len(logits),))
    with PlainPyTorchMode():
        expected = sample_gumbel(logits, seeds)
    assert torch.equal(sample_gumbel(logits, seeds), expected)


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_top_p_kernel_matches_tensor_operations(vocab_size):
    logits = create_random_logits(vocab_size)
    top_p = torch.rand(len(logits))
    top_p[0] = 0
    with PlainPyTorchMode():
        expected = apply_top_p(logits.clone(), top_p)
    assert torch.equal(apply_top_p(logits, top_p), expected)


@pytest.mark.parametrize("axis", ["tokens", "consecutive seeds"])
def test_noise_follows_the_gumbel_distribution(axis):
    if axis == "tokens":
        noise = compute_gumbel_noise(torch.tensor([12345678901234]), 50000)[0]
    else:
        noise = compute_gumbel_noise(torch.arange(50000), 3)[:, 2]
    assert scipy.stats.kstest(noise, "gumbel_r").pvalue > 0.01


def test_draws_follow_the_softmax():
    logits = torch.randn(32)
    token_ids = sample_gumbel(logits.repeat(100_000, 1), torch.randint(2**56, (100_000,)))
    expected_counts = logits.double().softmax(0) * len(token_ids)
    assert scipy.stats.chisquare(token_ids.bincount(minlength=32), expected_counts).pvalue > 0.01
