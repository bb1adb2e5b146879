"""The Switch Transformer's mixture of experts (Fedus et al., 2021), with the router as a kind of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo


class Router(zoo.Part):
    """Called as `(x)`. Maps each vector of `[..., emb_dim]` to probabilities over `n_experts` experts."""

    n_experts: int


class SoftmaxRouter(Router):
    """One linear layer and a softmax."""

    supports_graph_capture = True

    def __init__(self, emb_dim: int, *, n_experts: int = 4) -> None:
        super().__init__()
        self.n_experts = n_experts
        self.scores = nn.Linear(emb_dim, n_experts, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x).softmax(-1)


class Switch(zoo.FeedForward):
    """Sends each token to the expert with the highest router probability.

    `balance` is the weight of the load-balancing loss. The part does not declare `supports_graph_capture`, because
    the experts that it calls depend on tensor values.
    """

    def __init__(
        self, router: zoo.Factory[Router], *, expert: zoo.Factory[zoo.FeedForward] = "mlp", balance: float = 0.01
    ) -> None:
        super().__init__()
        self.router = router()
        self.experts = nn.ModuleList(expert() for _ in range(self.router.n_experts))
        self.balance = balance
        self.active_share = 1 / len(self.experts)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        probabilities = self.router(x)  # [batch, time, n_experts]
        weights, expert_indices = probabilities.max(-1)
        output = torch.zeros_like(x)
        for index in expert_indices.unique().tolist():
            is_routed = expert_indices == index
            output[is_routed] = self.experts[index](x[is_routed][None], ctx)[0].to(x.dtype)
        if self.training:
            token_probabilities = probabilities.flatten(0, 1) if ctx.real is None else probabilities[ctx.real]
            ctx.add_loss(self.balance * compute_balancing_loss(token_probabilities))
        return weights[..., None] * output


def compute_balancing_loss(probabilities: Tensor) -> Tensor:
    """Return the load-balancing loss of `[tokens, n_experts]` probabilities, which is 1 for uniform routing."""
    n_experts = probabilities.shape[-1]
    token_fractions = F.one_hot(probabilities.argmax(-1), n_experts).float().mean(0)
    return n_experts * (token_fractions * probabilities.mean(0)).sum()
