"""The reversible differences between a tensor in transformers' layout and in llama.cpp's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

type Config = dict[str, Any]


@dataclass(frozen=True)
class Conversion:
    """Both directions of one difference. Each takes the tensor and the transformers config."""

    to_gguf: Callable[[Tensor, Config], Tensor]
    from_gguf: Callable[[Tensor, Config], Tensor]


def get_head_dim(config: Config) -> int:
    """Return the width of an attention head."""
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _swap_axes(tensor: Tensor, outer: int, inner: int, width: int, dim: int = 0) -> Tensor:
    """View the axis `dim` as `[-1, outer, inner, width]`, and swap `outer` with `inner`."""
    grid = tensor.unflatten(dim, (-1, outer, inner, width))
    return grid.transpose(dim + 1, dim + 2).flatten(dim, dim + 3)


TRANSPOSED = Conversion(lambda tensor, _: tensor.t(), lambda tensor, _: tensor.t())
"""GPT-2's linear weights are `[inputs, outputs]` in transformers."""

UNIT_OFFSET = Conversion(lambda weight, _: weight.float() + 1, lambda weight, _: weight.float() - 1)
"""A norm that multiplies by `1 + weight` has the sum in GGUF."""

DEPTHWISE_KERNEL = Conversion(lambda weight, _: weight.squeeze(1), lambda weight, _: weight.unsqueeze(1))
"""A depthwise convolution has no axis of input channels in GGUF."""

NEGATIVE_EXPONENT = Conversion(lambda tensor, _: -tensor.float().exp(), lambda tensor, _: torch.log(-tensor.float()))
"""GGUF has the decay rate `-exp(A_log)`."""

INTERLEAVED_ROPE = Conversion(
    lambda tensor, config: _swap_axes(tensor, 2, get_head_dim(config) // 2, 1),
    lambda tensor, config: _swap_axes(tensor, get_head_dim(config) // 2, 2, 1),
)
"""For Llama, llama.cpp rotates adjacent channels, whereas transformers pairs the two halves of a head."""

QKV_BY_HEAD = Conversion(
    lambda tensor, config: _swap_axes(tensor, config["num_attention_heads"], 3, get_head_dim(config)),
    lambda tensor, config: _swap_axes(tensor, 3, config["num_attention_heads"], get_head_dim(config)),
)
"""GPT-NeoX has q, k and v of one head together, and GGUF has all queries first."""


def create_value_head_conversion(*, per_channel: bool, dim: int = 0) -> Conversion:
    """Gated DeltaNet's value heads are grouped by key head in transformers, and tiled over key heads in GGUF.

    Args:
        per_channel: Whether the axis has an entry for each channel of a head, or one for each head.
        dim: The axis. It ends with the value heads, which may follow queries and keys.
    """

    def reorder_heads(tensor: Tensor, config: Config, to_gguf: bool) -> Tensor:
        key_head_count = config["linear_num_key_heads"]
        group_size = config["linear_num_value_heads"] // key_head_count
        if group_size == 1:
            return tensor
        width = config["linear_value_head_dim"] if per_channel else 1
        value_length = key_head_count * group_size * width
        prefix, values = tensor.split([tensor.shape[dim] - value_length, value_length], dim)
        outer, inner = (key_head_count, group_size) if to_gguf else (group_size, key_head_count)
        return torch.cat([prefix, _swap_axes(values, outer, inner, width, dim)], dim)

    return Conversion(
        lambda tensor, config: reorder_heads(tensor, config, to_gguf=True),
        lambda tensor, config: reorder_heads(tensor, config, to_gguf=False),
    )


def create_query_scale_conversion(get_fixed_scalar: Callable[[Config], float]) -> Conversion:
    """llama.cpp fixes Gemma's `query_pre_attn_scalar`, so another value is folded into the query weights.

    An imported config has the fixed value, and its weights need no conversion.
    """

    def scale_queries(tensor: Tensor, config: Config) -> Tensor:
        ratio = get_fixed_scalar(config) / config["query_pre_attn_scalar"]
        return tensor if ratio == 1 else tensor.float() * ratio**0.5

    return Conversion(scale_queries, lambda tensor, _: tensor)
