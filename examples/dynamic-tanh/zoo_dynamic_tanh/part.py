"""Dynamic Tanh (Zhu et al., 2025)."""

import torch
from torch import Tensor, nn

import zoo


class DynamicTanh(zoo.Norm):
    """weight·tanh(alpha·x) + bias, which replaces normalization without computing any statistics."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor([alpha]))
        self.weight = nn.Parameter(torch.ones(emb_dim))
        self.bias = nn.Parameter(torch.zeros(emb_dim))

    def forward(self, x: Tensor) -> Tensor:  # [..., emb_dim]
        return self.weight * torch.tanh(self.alpha * x) + self.bias
