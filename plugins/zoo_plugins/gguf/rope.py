"""Converts transformers' `rope_parameters` to GGUF metadata and back.

llama.cpp keeps per-frequency factors in tensors. Here they are lists in the metadata, under the tensors' names.
"""

import math
from collections.abc import Collection
from typing import Any

import torch

import zoo

type Table = dict[str, Any]

FREQUENCY_FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
FACTOR_TENSORS = (FREQUENCY_FACTORS, *LONGROPE_FACTORS.values())

TRAINED_LENGTH = "original_max_position_embeddings"
TRAINED_LENGTH_KEY = "rope.scaling.original_context_length"
ATTENTION_FACTOR_KEY = "rope.scaling.attn_factor"
LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED_LENGTH: 8192}
YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


def write_rope(rope: Table, head_dim: int, scaling_methods: Collection[str]) -> Table:
    """Return the metadata for `rope`. A scaling that is not among `scaling_methods` is left out."""
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1))
    metadata: Table = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotary_dim}
    method = rope.get("rope_type")
    if method == "longrope" and "llama3" in scaling_methods and _is_static_longrope(rope):
        metadata[FREQUENCY_FACTORS] = list(rope["long_factor"])
        metadata[TRAINED_LENGTH_KEY] = rope[TRAINED_LENGTH]
    if method not in scaling_methods:
        return metadata
    if method in ("linear", "yarn"):
        metadata["rope.scaling.type"] = method
        metadata["rope.scaling.factor"] = float(rope["factor"])
    if method == "yarn":
        metadata[TRAINED_LENGTH_KEY] = rope[TRAINED_LENGTH]
        default_amplitude = _compute_yarn_amplitude(rope["factor"])
        metadata[ATTENTION_FACTOR_KEY] = rope.get("attention_factor", default_amplitude) / default_amplitude
    if method == "llama3":
        metadata[FREQUENCY_FACTORS] = _compute_llama3_factors(rope, rotary_dim).tolist()
        metadata |= {
            f"rope.llama3.{name}": rope[name] for name in ("factor", *LLAMA3_DEFAULTS)
        }  # Only import reads it.
    if method == "longrope":
        metadata[TRAINED_LENGTH_KEY] = rope[TRAINED_LENGTH]
        metadata[ATTENTION_FACTOR_KEY] = float(rope["attention_factor"])
        metadata |= {tensor_name: list(rope[name]) for name, tensor_name in LONGROPE_FACTORS.items()}
    return metadata


def pop_rope(metadata: Table, head_dim: int, context_length: int) -> Table:
    """Remove the rotary settings from `metadata`, and return them as `rope_parameters`."""
    rotary_dim = metadata.pop("rope.dimension_count", head_dim)
    rope: Table = {"rope_type": "default", "rope_theta": metadata.pop("rope.freq_base", 10000.0)}
    if rotary_dim != head_dim:
        rope["partial_rotary_factor"] = rotary_dim / head_dim
    method = metadata.pop("rope.scaling.type", "linear")
    factor = metadata.pop("rope.scaling.factor", None) or metadata.pop("rope.scale_linear", None) or 1.0
    trained_length = metadata.pop(TRAINED_LENGTH_KEY, context_length)
    attention_factor = metadata.pop(ATTENTION_FACTOR_KEY, 1.0)

    if LONGROPE_FACTORS["long_factor"] in metadata:
        factors = {name: metadata.pop(tensor_name) for name, tensor_name in LONGROPE_FACTORS.items()}
        return rope | _build_longrope(factors, trained_length, context_length, attention_factor)
    if method == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, TRAINED_LENGTH: trained_length}
        rope["attention_factor"] = attention_factor * _compute_yarn_amplitude(factor)
        keys = {name: f"rope.scaling.{key}" for name, key in YARN_KEYS.items()}
        return rope | {name: metadata.pop(key) for name, key in keys.items() if key in metadata}
    if method not in ("none", "linear") or attention_factor != 1:
        raise zoo.ZooError(f'the rotary scaling "{method}" with attn_factor={attention_factor} is not implemented.')
    if method == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    if FREQUENCY_FACTORS not in metadata:
        return rope

    frequency_factors = metadata.pop(FREQUENCY_FACTORS)
    defaults = LLAMA3_DEFAULTS | {"factor": max(frequency_factors)}
    llama3 = rope | {name: metadata.pop(f"rope.llama3.{name}", default) for name, default in defaults.items()}
    if torch.allclose(_compute_llama3_factors(llama3, rotary_dim), torch.tensor(frequency_factors), rtol=1e-4):
        return llama3 | {"rope_type": "llama3"}
    return rope | _build_longrope(
        dict.fromkeys(LONGROPE_FACTORS, frequency_factors), trained_length, context_length, 1.0
    )


def _build_longrope(factors: Table, trained_length: int, context_length: int, attention_factor: float) -> Table:
    return factors | {
        "rope_type": "longrope",
        "factor": context_length / trained_length,
        TRAINED_LENGTH: trained_length,
        "attention_factor": attention_factor,
    }


def _is_static_longrope(rope: Table) -> bool:
    return list(rope["short_factor"]) == list(rope["long_factor"]) and rope.get("attention_factor") == 1


def _compute_yarn_amplitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _compute_llama3_factors(rope: Table, rotary_dim: int) -> torch.Tensor:
    """Return the divisor of each frequency: 1 for fast ones, `factor` for slow ones, and a blend in between."""
    frequencies = rope["rope_theta"] ** -(torch.arange(0, rotary_dim, 2, dtype=torch.float64) / rotary_dim)
    rotation_counts = frequencies * rope[TRAINED_LENGTH] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled_fraction = ((rotation_counts - low) / (high - low)).clamp(0, 1)
    return (1 / (unscaled_fraction + (1 - unscaled_fraction) / rope["factor"])).float()
