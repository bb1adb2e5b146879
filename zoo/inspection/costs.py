"""A model's resource estimate: parameters, memory and FLOPs. It needs no weights."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zoo.errors import ZooError
from zoo.inspection.cache_size import sum_cache_bytes
from zoo.inspection.decode_step import measure_decode_step
from zoo.model.addresses import get_part_metadata, is_weight_module
from zoo.model.transformer import Transformer

TRAINING_BYTES_PER_PARAMETER = 16  # float32 weight, gradient, and AdamW's two moments


@dataclass(frozen=True)
class Costs:
    """What `zoo.costs` returns."""

    parameters: int
    """The number of parameters. A tied tensor counts once."""

    parts: dict[str, int]
    """The number of parameters by kind."""

    memory: dict[str, dict[str, int]]
    """Bytes by dtype: of the "weights", of one sequence's "cache" at full context, and of "training".

    Training counts float32 weights, gradients and AdamW's moments, plus a copy of the weights in a 16-bit dtype. It
    does not count activations.
    """

    flops_per_token: int
    """The FLOPs of matrix multiplications in the forward pass of one token, with the context half full."""


def costs(model: Transformer) -> Costs:
    """Return the resource estimate of `model`, which may come from `zoo.outline`.

    Cache size and FLOPs are measured by running the variant's parts on one token without their weights.

    Raises:
        ZooError: If that forward pass fails.
    """
    parameters_by_kind = count_parameters_by_kind(model)
    parameter_count = sum(parameters_by_kind.values())
    float32_step = measure_decode_step(model, torch.float32)
    half_step = float32_step
    with suppress(ZooError):  # A part need not support 16-bit activations.
        half_step = measure_decode_step(model, torch.bfloat16)

    encoder = model.variant.stacks.get("encoder")
    source_length = encoder.settings["context_length"] if encoder else 0
    memory = {}
    for dtype_name, step, item_size in (
        ("float32", float32_step, 4),
        ("bfloat16", half_step, 2),
        ("float16", half_step, 2),
    ):
        copy_size = 0 if dtype_name == "float32" else item_size
        memory[dtype_name] = {
            "weights": parameter_count * item_size,
            "cache": sum_cache_bytes(step, model.variant["context_length"], source_length),
            "training": parameter_count * (TRAINING_BYTES_PER_PARAMETER + copy_size),
        }
    return Costs(parameter_count, parameters_by_kind, memory, round(float32_step.flops))


def count_parameters(model: nn.Module) -> int:
    """Return the number of parameters. A tied tensor counts once, and a quantized matrix counts its elements."""
    return sum(count_parameters_by_kind(model).values())


def count_parameters_by_kind(model: nn.Module) -> dict[str, int]:
    """Return the number of parameters by the kind of the innermost part that holds them."""
    counts = Counter[str]()
    seen_ids: set[int] = set()

    def visit_module(module: nn.Module, kind: str) -> None:
        if metadata := get_part_metadata(module):
            kind = metadata.choice.kind
        weights: Iterable[Any] = [module] if is_weight_module(module) else module.parameters(recurse=False)
        for weight in weights:
            if id(weight) not in seen_ids:
                seen_ids.add(id(weight))
                counts[kind] += weight.numel()
        for child in module.children():
            visit_module(child, kind)

    visit_module(model, "other")
    return dict(counts)
