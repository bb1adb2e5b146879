"""Linear attention (Katharopoulos et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class LinearAttention(zoo.Attention):
    """Attention without a softmax. Its recurrent state is two running sums, whatever the sequence length."""

    stepwise = True  # Tokens interact only within one forward pass and through ctx.state.
    supports_graph_capture = True
    applies = ("rotate",)  # The state has no attention scores to add a bias to.

    def __init__(self, emb_dim: int, n_heads: int, head_dim: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.head_dim = head_dim
        self.qkv = nn.Linear(emb_dim, 3 * n_heads * head_dim)
        self.out = nn.Linear(n_heads * head_dim, emb_dim)

    def new_state(self, slots: int) -> dict[str, Tensor]:
        return {
            "kv_sum": torch.zeros(slots, self.n_heads, self.head_dim, self.head_dim),
            "k_sum": torch.zeros(slots, self.n_heads, self.head_dim, 1),
        }

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        qkv = self.qkv(x).float().unflatten(-1, (3, self.n_heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # [batch, heads, time, head_dim]
        q, k = ctx.position.rotate(q, k, ctx.positions)
        q = F.elu(q) + 1  # This feature map keeps the scores positive.
        k = F.elu(k) + 1

        state = ctx.state(self)
        scores = (q @ k.mT) * ctx.mask_within  # [batch, heads, time, time]
        numerator = scores @ v + q @ state["kv_sum"]
        denominator = scores.sum(-1, keepdim=True) + q @ state["k_sum"] + 1e-6
        state["kv_sum"] = state["kv_sum"] + k.mT @ v
        state["k_sum"] = state["k_sum"] + k.sum(-2)[..., None]

        head_outputs = (numerator / denominator).to(x.dtype)
        return self.out(head_outputs.transpose(1, 2).flatten(2))
