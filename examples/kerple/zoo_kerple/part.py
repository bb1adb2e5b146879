"""KERPLE, in its logarithmic form (Chi et al., 2022)."""

import torch
from torch import Tensor, nn

import zoo


class Kerple(zoo.Position):
    """Lowers an attention score by height·log(1 + rate·distance). Each head learns its height and rate."""

    supports_graph_capture = True

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.log_height = nn.Parameter(torch.zeros(n_heads, 1, 1))  # Stored as logarithms, to stay positive.
        self.log_rate = nn.Parameter(torch.linspace(0, -4, n_heads).view(n_heads, 1, 1))

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:  # -> [batch, heads, time, keys]
        distance = (query_positions[:, None, :, None] - key_positions[:, None, None, :]).abs()
        return -self.log_height.exp() * (self.log_rate.float().exp() * distance).log1p()
