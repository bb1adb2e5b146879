"""Triton kernels for `zoo.kernels.sampling`. Each row is split among many programs, so one row fills the GPU."""

# mypy: disable-error-code="no-untyped-def, import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels import noise_hash

BLOCK_SIZE = 4096
BIN_COUNT = tl.constexpr(16)  # Each round of the top-p search determines four bits of the cutoff.
SEARCH_ROUNDS = 7
TOKEN_MULTIPLIER = tl.constexpr(noise_hash.TOKEN_MULTIPLIER)
MAX_UNIFORM = tl.constexpr(noise_hash.MAX_UNIFORM)
FIRST_SHIFT, FIRST_MULTIPLIER = map(tl.constexpr, noise_hash.HASH_ROUNDS[0])
SECOND_SHIFT, SECOND_MULTIPLIER = map(tl.constexpr, noise_hash.HASH_ROUNDS[1])


def select_argmax(logits: Tensor, seeds: Tensor | None) -> Tensor:
    """Return each row's argmax, after adding Gumbel noise if there are `seeds`."""
    row_count, vocab_size = logits.shape
    block_count = triton.cdiv(vocab_size, BLOCK_SIZE)
    best_scores = logits.new_empty((row_count, block_count))
    best_ids = logits.new_empty((row_count, block_count), dtype=torch.int64)
    seeds = None if seeds is None else seeds.contiguous()
    _argmax_kernel[row_count, block_count](
        logits.contiguous(), seeds, best_scores, best_ids, vocab_size, BLOCK_SIZE, num_warps=8
    )
    return best_ids.gather(-1, best_scores.argmax(-1, keepdim=True))[:, 0]


def apply_top_p(logits: Tensor, top_p: Tensor) -> Tensor:
    """Find each row's cutoff by a 16-way search on the bits of exp(logit - max), and ban the tokens below it."""
    logits = logits.contiguous()
    row_count, vocab_size = logits.shape
    block_count = triton.cdiv(vocab_size, BLOCK_SIZE)
    max_logits = logits.amax(-1)
    masses = logits.new_empty((row_count, SEARCH_ROUNDS, block_count, BIN_COUNT.value))
    cutoff_bits = logits.new_empty((row_count, SEARCH_ROUNDS + 1), dtype=torch.int32)
    for round_index in range(SEARCH_ROUNDS + 1):
        _top_p_kernel[row_count, block_count](
            logits,
            max_logits,
            top_p,
            top_p.stride(0),
            masses,
            cutoff_bits,
            vocab_size,
            round_index,
            SEARCH_ROUNDS,
            BLOCK_SIZE,
            triton.next_power_of_2(block_count),
        )
    return logits


@triton.jit
def _shift_right(bits, count: tl.constexpr):
    return (bits >> count) & (2 ** (32 - count) - 1)


@triton.jit
def _mix_bits(bits):
    bits = (bits ^ _shift_right(bits, FIRST_SHIFT)) * FIRST_MULTIPLIER
    return (bits ^ _shift_right(bits, SECOND_SHIFT)) * SECOND_MULTIPLIER


@triton.jit
def _argmax_kernel(logits, seeds, best_scores, best_ids, vocab_size, block_size: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token_ids = block * block_size + tl.arange(0, block_size)
    scores = tl.load(logits + row * vocab_size + token_ids, mask=token_ids < vocab_size, other=float("-inf"))
    if seeds is not None:
        seed = tl.load(seeds + row)
        bits = _mix_bits(token_ids * TOKEN_MULTIPLIER + seed.to(tl.int32))
        bits = _mix_bits(bits + (seed >> 32).to(tl.int32))
        uniform = tl.minimum((_shift_right(bits, 1).to(tl.float32) + 0.5) * 2.0**-31, MAX_UNIFORM)
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
        scores -= tl.log(tl.where(uniform < 2.0**-6, series, -tl.log(1 - uniform)))
    best_score, best_offset = tl.max(scores, 0, return_indices=True, return_indices_tie_break_left=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, best_score)
    tl.store(best_ids + row * tl.num_programs(1) + block, tl.minimum(block * block_size + best_offset, vocab_size - 1))


@triton.jit(do_not_specialize=["round_index"])
def _top_p_kernel(
    logits,
    max_logits,
    top_p,
    top_p_stride,
    masses,
    cutoff_bits,
    vocab_size,
    round_index,
    round_count: tl.constexpr,
    block_size: tl.constexpr,
    padded_block_count: tl.constexpr,
):
    """Narrow the cutoff from the previous round's masses. Then sum this block's masses, or finally ban its tokens."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    round_stride = tl.num_programs(1) * BIN_COUNT
    masses += row * round_count * round_stride
    cutoff_bits += row * (round_count + 1) + round_index
    bins = tl.arange(0, BIN_COUNT)
    shift = 26 - 4 * round_index  # A weight is at most 1.0, whose bits are below 2³⁰.

    cutoff = tl.full((), 0, tl.int32)
    if round_index > 0:
        blocks = tl.arange(0, padded_block_count)
        is_block = blocks < tl.num_programs(1)
        total_mass = tl.sum(tl.load(masses + blocks * BIN_COUNT, mask=is_block, other=0.0))
        required_mass = tl.maximum(total_mass * tl.load(top_p + row * top_p_stride), 1.0)
        offsets = (round_index - 1) * round_stride + blocks[:, None] * BIN_COUNT + bins[None, :]
        bin_masses = tl.sum(tl.load(masses + offsets, mask=is_block[:, None], other=0.0), 0)
        last_bin = tl.max(tl.where(bin_masses >= required_mass, bins, 0))
        cutoff = tl.load(cutoff_bits - 1) + (last_bin << (shift + 4))
    if block == 0:
        tl.store(cutoff_bits, cutoff)

    token_ids = block * block_size + tl.arange(0, block_size)
    pointers = logits + row * vocab_size + token_ids
    weights = tl.exp(tl.load(pointers, mask=token_ids < vocab_size, other=float("-inf")) - tl.load(max_logits + row))
    weight_bits = weights.to(tl.int32, bitcast=True)
    if round_index == round_count:
        tl.store(pointers, float("-inf"), mask=(token_ids < vocab_size) & (weight_bits < cutoff))
    else:
        for bin_index in tl.static_range(BIN_COUNT):
            mass = tl.sum(tl.where(weight_bits >= cutoff + (bin_index << shift), weights, 0.0))
            tl.store(masses + round_index * round_stride + block * BIN_COUNT + bin_index, mass)
