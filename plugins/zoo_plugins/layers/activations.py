"""Elementwise activation functions."""

import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class GELU(zoo.Activation):
    """x·Φ(x), where Φ is the standard normal CDF."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x)


class TanhGELU(zoo.Activation, nn.GELU):
    """GELU with Φ approximated by a tanh (GPT-1, GPT-2)."""

    supports_graph_capture = True

    def __init__(self) -> None:
        super().__init__(approximate="tanh")


class ReLU(zoo.Activation):
    """max(x, 0)."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


class SiLU(zoo.Activation):
    """x·sigmoid(x). In a gated feed-forward, this is SwiGLU."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(x)


class SquaredReLU(zoo.Activation):
    """max(x, 0)²."""

    supports_graph_capture = True

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()
