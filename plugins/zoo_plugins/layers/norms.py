"""Normalization layers. Each normalizes the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from zoo_plugins.options import Positive


class LayerNorm(zoo.Norm, nn.LayerNorm):
    """Normalizes each vector to mean 0 and variance 1, then applies a learned scale and bias."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, bias: bool = True, *, eps: Positive = 1e-5) -> None:
        super().__init__(emb_dim, eps, bias=bias)


class WeightlessLayerNorm(zoo.Norm, nn.LayerNorm):
    """LayerNorm with no learned scale or bias (OLMo)."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, eps: Positive = 1e-5) -> None:
        super().__init__(emb_dim, eps, elementwise_affine=False)


class RMSNorm(zoo.Norm, nn.RMSNorm):
    """Divides each vector by its root mean square, then applies a learned scale (Llama, T5)."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, eps: Positive = 1e-5) -> None:
        super().__init__(emb_dim, eps)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == torch.float16 and x.dtype == torch.float32:  # See `float32_output` of the MLP.
            return F.rms_norm(x, self.normalized_shape, None, self.eps).half() * self.weight
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class WeightlessRMSNorm(zoo.Norm, nn.RMSNorm):
    """RMSNorm with no learned scale (nanochat)."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, eps: Positive = 1e-6) -> None:
        super().__init__(emb_dim, eps, elementwise_affine=False)


class OffsetRMSNorm(zoo.Norm):
    """RMSNorm whose scale is `1 + offset`, with `offset` learned (Gemma)."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, eps: Positive = 1e-6) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(emb_dim))
        self.eps = eps

    def adopt(self, old: dict[str, Tensor]) -> dict[str, Tensor]:
        if "weight" in old:
            old["offset"] = old.pop("weight") - 1
        return old

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.offset.shape, 1 + self.offset.float(), self.eps).to(x.dtype)


class NoNorm(zoo.Norm):
    """The identity function."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return x
