"""Resolves the training options that were left unset, from the model, the data and the machine."""

import math
from dataclasses import replace

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from zoo.checkpoint.transforms import has_transform
from zoo.config.training_options import TrainingOptions
from zoo.errors import ZooError
from zoo.kernels.target import are_kernels_available, get_host_target
from zoo.pretrained.model import Model

TEXT_BLOCK_SIZE = 256
EXAMPLE_BLOCK_SIZE = 2048
ACTIVATION_BYTES = 96  # that one layer keeps for each token and channel, with a margin
TRAINED_PARAMETER_BYTES = 16  # the weight, its gradient and Adam's two moments
MAX_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 65536}  # a larger forward pass is no faster
QLORA_CPU_MICRO_BATCH_TOKENS = 256  # malloc keeps freed activations resident, in proportion to the micro-batch


def resolve_block_size(options: TrainingOptions, model: Model, is_plain_text: bool) -> int:
    """Return the maximum number of input tokens in a sequence.

    Raises:
        ZooError: If `options.block_size` exceeds the model's context length.
    """
    context_length = min(stack.settings["context_length"] for stack in model.variant.stacks.values())
    block_size = options.block_size or min(context_length, TEXT_BLOCK_SIZE if is_plain_text else EXAMPLE_BLOCK_SIZE)
    if block_size > context_length:
        raise ZooError(f"block_size is {block_size}, and the model's context holds {context_length} tokens.")
    return block_size


def resolve_defaults(
    options: TrainingOptions,
    model: Model,
    *,
    block_size: int,
    sequence_count: int,
    example_lengths: NDArray[np.int64] | None,
    from_scratch: bool,
    data_parallel_size: int,
) -> TrainingOptions:
    """Return `options` with every size, rate and interval set.

    Args:
        options: The options as the user gave them.
        model: The model to train.
        block_size: The result of `resolve_block_size`.
        sequence_count: The number of training examples, or of blocks of text.
        example_lengths: The input length of each training example, or None for plain text.
        from_scratch: Whether training starts from random weights.
        data_parallel_size: The number of processes over which a batch is divided.
    """
    max_length = padded_length = block_size
    if example_lengths is not None:
        max_length = int(example_lengths.max())
        padded_length = min(block_size, int(2 * (example_lengths.mean() + 1)) + 1)  # an estimate for uneven lengths

    default_batch_size = min(4096 // padded_length, 64) if from_scratch else min(1024 // padded_length, 8)
    if options.batch_tokens:
        default_batch_size = options.batch_tokens // padded_length
    default_batch_size = min(max(default_batch_size, 1), sequence_count)
    batch_size = options.batch_size or math.ceil(default_batch_size / data_parallel_size) * data_parallel_size
    if batch_size % data_parallel_size:
        raise ZooError(f"batch_size must be a multiple of the {data_parallel_size} processes, got {batch_size}.")
    micro_batch_size = options.micro_batch_size or _estimate_micro_batch_size(model, max_length)

    steps = options.steps or _compute_step_count(
        options.epochs, sequence_count / batch_size, from_scratch=from_scratch, has_examples=example_lengths is not None
    )
    precision = options.precision or ("float32" if model.device.type == "cpu" else "fastest")
    if precision == "fastest":
        precision = "bfloat16" if has_fast_bfloat16(model.device) else "float32"
    return replace(
        options,
        steps=steps,
        epochs=None,
        block_size=block_size,
        batch_size=batch_size,
        micro_batch_size=min(micro_batch_size, batch_size // data_parallel_size),
        lr=options.lr or (6e-4 if from_scratch or options.lora else 5e-5),
        warmup=steps // 20 if options.warmup is None else options.warmup,
        precision=precision,
        eval_every=options.eval_every or max(steps // 5, 1),
        eval_tokens=options.eval_tokens or min(max(steps * batch_size * padded_length // 25, 4096), 2**20),
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and are_kernels_available() and get_host_target().has_feature("avx512bf16")


def _compute_step_count(epochs: float | None, steps_per_epoch: float, *, from_scratch: bool, has_examples: bool) -> int:
    if epochs:
        return math.ceil(round(epochs * steps_per_epoch, 6))
    step_count = 1000 if from_scratch else min(max(math.ceil(round(3 * steps_per_epoch, 6)), 20), 200)
    return max(step_count, math.ceil(steps_per_epoch)) if has_examples else step_count


def _estimate_micro_batch_size(model: Model, sequence_length: int) -> int:
    """Return how many sequences fit in half of the memory that the weights, gradients and optimizer leave free."""
    is_cuda = model.device.type == "cuda"
    total_bytes = torch.cuda.mem_get_info(model.device)[1] if is_cuda else psutil.virtual_memory().total
    free_bytes = total_bytes - TRAINED_PARAMETER_BYTES * sum(parameter.numel() for parameter in model.parameters())
    layer_count = sum(len(stack.layers) for stack in model.variant.stacks.values())
    token_count = free_bytes // 2 // (ACTIVATION_BYTES * layer_count * model.variant["emb_dim"])
    max_token_count = MAX_MICRO_BATCH_TOKENS["cuda" if is_cuda else "cpu"]
    if has_transform(model, "quantized") and not is_cuda:
        max_token_count = QLORA_CPU_MICRO_BATCH_TOKENS
    return max(min(token_count, max_token_count) // sequence_length, 1)
