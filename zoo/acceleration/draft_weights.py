"""An int8 copy of a model's linear layers, with which the model drafts tokens for itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from zoo.acceleration.linear import weight_override
from zoo.quantization.compact_weight import CompactWeight
from zoo.quantization.packed import Packed

DRAFT_BITS = 8
BREAK_EVEN_TOKENS = 64
BREAK_EVEN_TOKENS_16_BIT = 400  # An int8 copy saves less on weights that are half as large already.


class Int8DraftWeights:
    """Quantizes each linear layer on first use. A stale copy lowers the acceptance rate, and changes no output.

    Attributes:
        eligible_token_count: A drafter's count of the tokens that this copy could have sped up.
    """

    def __init__(self) -> None:
        self.eligible_token_count = 0
        self._output_layer: nn.Module | None = None
        self._weights: dict[nn.Module, Packed] = {}

    @property
    def is_built(self) -> bool:
        """Whether any layer has been quantized."""
        return bool(self._weights)

    @property
    def break_even_token_count(self) -> int:
        """The number of tokens on which drafting saves the time to quantize the weights and capture its graphs."""
        weight = getattr(self._output_layer, "weight", None)
        is_16_bit = isinstance(weight, CompactWeight) or (weight is not None and weight.dtype is not torch.float32)
        return BREAK_EVEN_TOKENS_16_BIT if is_16_bit else BREAK_EVEN_TOKENS

    @contextmanager
    def override_weights(self) -> Iterator[None]:
        """Make linear layers use the int8 weights, in this thread only."""
        token = weight_override.set(self._get_weight)
        try:
            yield
        finally:
            weight_override.reset(token)

    def reset_weights(self, output_layer: nn.Module | None) -> None:
        """Discard the copy. `output_layer` is the model's projection to the vocabulary."""
        self.eligible_token_count = 0
        self._output_layer = output_layer
        self._weights = {}

    def _get_weight(self, layer: nn.Module, weight: Tensor, x: Tensor) -> Packed:
        packed = self._weights.get(layer)
        if packed is None:
            packed = Packed.nearest(weight.stored if isinstance(weight, CompactWeight) else weight, DRAFT_BITS)
            if layer is self._output_layer:  # Its input is mostly constant, so one sample shows the mean error.
                packed.apply_bias_correction(weight, x.reshape(-1, x.shape[-1]).mean(0))
            self._weights[layer] = packed
        return packed
