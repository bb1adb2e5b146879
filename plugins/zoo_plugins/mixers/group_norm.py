"""The norm inside a mixer, which does not follow the variant's `norm`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GroupRMSNorm(nn.Module):
    """RMSNorm, computed in float32, over each of `n_groups` equal slices of the last dimension."""

    supports_graph_capture = True

    def __init__(self, dim: int, eps: float, n_groups: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps
        self.n_groups = n_groups

    def forward(self, x: Tensor) -> Tensor:  # [..., dim]
        groups = x.float().unflatten(-1, (self.n_groups, -1))
        normalized = F.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(-2)
        return (normalized * self.weight).to(x.dtype)
