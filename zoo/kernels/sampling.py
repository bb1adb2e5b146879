"""Sampling operations on float32 logits `[batch, vocab]`.

Each is defined by tensor operations that run on any device without a host synchronization, and uses a kernel on a CPU
or a CUDA device where one is available.
"""

import math

import torch
from torch import Tensor

from zoo.kernels.builder import F32, I32, I64, KernelBuilder, Pointer, Value, Variable
from zoo.kernels.compiler import can_use_cpu_kernel, compile_kernel, launch_kernel
from zoo.kernels.cuda_target import can_use_cuda_kernel
from zoo.kernels.noise_hash import HASH_ROUNDS, MAX_UNIFORM, TOKEN_MULTIPLIER
from zoo.kernels.vector_math import compute_exp, evaluate_polynomial
lazy from zoo.kernels import cuda_sampling

LANES = 16


def select_argmax(logits: Tensor) -> Tensor:
    """Return the index of each row's largest logit, and the lowest index among equals."""
    if _can_use_cpu_kernel(logits):
        return _launch_argmax(logits, seeds=None)
    if can_use_cuda_kernel(logits):
        return cuda_sampling.select_argmax(logits, seeds=None)
    return logits.argmax(-1)


def sample_gumbel(logits: Tensor, seeds: Tensor) -> Tensor:
    """Draw a token from each row's softmax, as the argmax of the logits plus Gumbel noise.

    A token's noise is a hash of its id and the row's int64 entry in `seeds`. Unlike a search in the cumulative sum, the
    result is barely affected by rounding, and a draft model with the same seed mostly selects the same token.
    """
    if _can_use_cpu_kernel(logits):
        return _launch_argmax(logits, seeds.contiguous())
    if can_use_cuda_kernel(logits):
        return cuda_sampling.select_argmax(logits, seeds)
    return (logits + compute_gumbel_noise(seeds, logits.shape[-1])).argmax(-1)


def apply_top_p(logits: Tensor, top_p: Tensor) -> Tensor:
    """Ban, in place, all but the fewest likeliest tokens whose probabilities reach `top_p`, which is `[batch]`.

    Tokens that tie with the last one are kept, and so is the likeliest.
    """
    if _can_use_cpu_kernel(logits):
        launch_kernel(compile_kernel(_emit_top_p, 4), logits, top_p.contiguous(), *logits.shape)
        return logits
    if can_use_cuda_kernel(logits):
        return cuda_sampling.apply_top_p(logits, top_p)
    sorted_logits = logits.sort(descending=True).values
    cumulative_mass = (sorted_logits - sorted_logits[:, :1]).exp().cumsum(-1)
    last_rank = (cumulative_mass < top_p[:, None] * cumulative_mass[:, -1:]).sum(-1, keepdim=True)
    return logits.masked_fill_(logits < sorted_logits.gather(-1, last_rank), -torch.inf)


def compute_gumbel_noise(seeds: Tensor, vocab_size: int) -> Tensor:
    """Return the noise of `sample_gumbel`, `[batch, vocab_size]`."""

    def shift_right(bits: Tensor, count: int) -> Tensor:  # A logical shift: torch's own extends the sign.
        return (bits >> count) & (2 ** (32 - count) - 1)

    bits = torch.arange(vocab_size, dtype=torch.int32, device=seeds.device) * TOKEN_MULTIPLIER
    for seed_half in (seeds.int(), (seeds >> 32).int()):
        bits = bits + seed_half[:, None]
        for shift, multiplier in HASH_ROUNDS:
            bits = (bits ^ shift_right(bits, shift)) * multiplier
    uniform = ((shift_right(bits, 1).float() + 0.5) * 2.0**-31).clamp(max=MAX_UNIFORM)
    return -(-(-uniform).log1p()).log()


def _can_use_cpu_kernel(logits: Tensor) -> bool:
    is_supported = logits.dtype is torch.float32 and logits.is_contiguous() and logits.shape[-1] >= LANES
    return is_supported and can_use_cpu_kernel(logits)


def _launch_argmax(logits: Tensor, seeds: Tensor | None) -> Tensor:
    token_ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    kernel = compile_kernel(_emit_argmax, 5, adds_noise=seeds is not None)
    launch_kernel(kernel, logits, 0 if seeds is None else seeds, token_ids, *logits.shape)
    return token_ids


def _emit_argmax(builder: KernelBuilder, *arguments: Value, adds_noise: bool) -> None:
    logits_address, seeds_address, output_address, row_count, vocab_size = arguments
    lane_indices = builder.create_constant(list(range(LANES)), I32)
    for row in builder.parallel_range(row_count):
        logits = Pointer(logits_address, F32) + row * vocab_size
        best_scores = builder.create_accumulator(LANES, -math.inf)
        best_ids = builder.create_accumulator(LANES, 0, I32)
        for block_start in builder.serial_range(0, vocab_size, LANES):
            start = block_start.clamp_max(vocab_size - LANES)  # The last block overlaps its predecessor.
            scores = Variable(logits.load_vector(start, LANES))
            token_ids = lane_indices + start.convert_to(I32)
            if adds_noise:
                with builder.if_positive(_count_lanes_above(scores.value, -math.inf)):
                    scores.value += _emit_gumbel_noise(token_ids, Pointer(seeds_address, I64)[row])
            best_ids.value = best_scores.value.select_less_than(scores.value, token_ids, best_ids.value)
            best_scores.value = best_scores.value.clamp_min(scores.value)
        negated_ids = best_ids.value * -1
        is_not_best = negated_ids.coerce_operand(-(2**31))
        candidates = best_scores.value.select_less_than(best_scores.value.find_max_lane(), is_not_best, negated_ids)
        Pointer(output_address, I64)[row] = (candidates.find_max_lane() * -1).convert_to(I64)


def _emit_gumbel_noise(token_ids: Value, seed: Value) -> Value:
    bits = token_ids * TOKEN_MULTIPLIER
    for seed_half in (seed, seed >> 32):
        bits += seed_half.convert_to(I32)
        for shift, multiplier in HASH_ROUNDS:
            bits = Value(bits.builder, bits.builder.ir.xor(bits.llvm_value, (bits >> shift).llvm_value)) * multiplier
    uniform = (((bits >> 1).convert_to(F32) + 0.5) * 2.0**-31).clamp_max(MAX_UNIFORM)
    # -log(1 - u) takes its Taylor series for small u, where the subtraction would cancel most digits.
    series = evaluate_polynomial(uniform, [0, 1, 1 / 2, 1 / 3, 1 / 4])
    exponential = uniform.select_less_than(2.0**-6, series, _emit_log(uniform * -1.0 + 1.0) * -1.0)
    return _emit_log(exponential) * -1.0


def _emit_log(x: Value) -> Value:
    """Return the logarithm of a positive normal number, from its exponent and the series of 2·atanh."""
    sqrt_half_bits = 0x3F3504F3
    bits = x.bitcast_to(I32) + (0x3F800000 - sqrt_half_bits)
    exponent = ((bits >> 23) - 127).convert_to(F32)
    mantissa = ((bits & 0x7FFFFF) + sqrt_half_bits).bitcast_to(F32)  # From √½ to √2.
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent * math.log(2) + ratio * evaluate_polynomial(ratio * ratio, [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9])


def _count_lanes_above(values: Value, limit: Value | float) -> Value:
    ones = values.builder.create_constant([1] * LANES, I32)
    return values.coerce_operand(limit).select_less_than(values, ones, 0).sum_lanes()


def _emit_top_p(builder: KernelBuilder, *arguments: Value) -> None:
    """Find each row's cutoff by bisection on the bits of exp(logit - max), which needs no sort."""
    logits_address, top_p_address, row_count, vocab_size = arguments
    weights = builder.allocate_scratch(vocab_size + LANES, F32)
    likely_weights = builder.allocate_scratch(vocab_size + LANES, F32)
    lane_indices = builder.create_constant(list(range(LANES)), I32)
    zeros = builder.create_constant([0.0] * LANES, F32)
    last_start = vocab_size - LANES  # The last block overlaps its predecessor.

    for row in builder.parallel_range(row_count):
        logits = Pointer(logits_address, F32) + row * vocab_size
        top_p = Pointer(top_p_address, F32)[row]
        maxima = builder.create_accumulator(LANES, -math.inf)
        for start in builder.serial_range(0, vocab_size, LANES):
            maxima.value = maxima.value.clamp_min(logits.load_vector(start.clamp_max(last_start), LANES))
        max_logit = maxima.value.find_max_lane()

        totals = builder.create_accumulator(LANES)
        for start in builder.serial_range(0, vocab_size, LANES):
            block = compute_exp(logits.load_vector(start.clamp_max(last_start), LANES) - max_logit)
            weights[start] = block
            overlap = (start - start.clamp_max(last_start)).convert_to(I32)
            totals.value += lane_indices.select_less_than(overlap, zeros, block)
        total_mass = totals.value.sum_lanes()
        required_mass = (total_mass * top_p).clamp_min(1.0)

        # The tokens below `floor` add up to less than 1 - top_p, so the search skips blocks that hold no others.
        floor = (total_mass - required_mass) * 0.5 / vocab_size.convert_to(F32)
        likely_count = Variable(builder.create_constant(0))
        for start in builder.serial_range(0, vocab_size, LANES):
            overlap = (start - start.clamp_max(last_start)).convert_to(I32)
            block = lane_indices.select_less_than(overlap, zeros, weights.load_vector(start, LANES))
            likely_weights[likely_count.value] = block
            likely_count.value += _count_lanes_above(block, floor).clamp_max(1).convert_to(I64) * LANES

        cutoff_bits = Variable(builder.create_constant(0, I32))
        for step in builder.serial_range(0, 30):  # A weight is at most 1.0, whose bits are below 2³⁰.
            candidate_bits = cutoff_bits.value + (builder.create_constant(2**29) >> step).convert_to(I32)
            masses = builder.create_accumulator(LANES)
            for start in builder.serial_range(0, likely_count.value, LANES):
                block = likely_weights.load_vector(start, LANES)
                masses.value += block.bitcast_to(I32).select_less_than(candidate_bits, zeros, block)
            mass = masses.value.sum_lanes()
            cutoff_bits.value = mass.select_less_than(required_mass, cutoff_bits.value, candidate_bits)

        for start in builder.serial_range(0, vocab_size, LANES):
            weight_bits = weights.load_vector(start, LANES).bitcast_to(I32)
            block = logits.load_vector(start.clamp_max(last_start), LANES)
            banned = block.coerce_operand(-math.inf)
            logits[start.clamp_max(last_start)] = weight_bits.select_less_than(cutoff_bits.value, banned, block)
