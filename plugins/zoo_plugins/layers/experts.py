"""Mixtures of experts, which run only some of their feed-forwards for each token."""

from collections import defaultdict
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import zoo
from zoo.plugin_api import call_selected_modules, graph_break
from zoo_plugins.options import Count, NonNegative, Positive

ExpertFactory = zoo.Factory[zoo.FeedForward]
ExpertCount = Annotated[int, Field(ge=1, le=1024)]


class MixtureOfExperts(zoo.FeedForward):
    """Routes each token to `top_k` of `n_experts` feed-forwards by a softmax, and sums their outputs (Mixtral).

    Args:
        expert: The feed-forward that each expert is.
        balance: The weight of the auxiliary load-balancing loss in training.
        normalize: Whether the selected experts' weights are rescaled to sum to 1. Defaults to true.
        router_bias: Whether the router has a bias. Defaults to false.
        shared_expert: A feed-forward that every token also goes through.
        gate_shared_expert: Whether a learned sigmoid gate scales the shared expert (Qwen2-MoE). Defaults to false.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        *,
        expert: ExpertFactory = "gated",  # type: ignore[assignment]
        n_experts: ExpertCount = 4,
        top_k: Count = 2,
        balance: NonNegative = 0.01,
        normalize: bool | None = None,
        router_bias: bool | None = None,
        shared_expert: ExpertFactory | None = None,
        gate_shared_expert: bool | None = None,
    ) -> None:
        super().__init__()
        if top_k > n_experts:
            raise ValueError(f"top_k {top_k} is more than n_experts {n_experts}.")
        if gate_shared_expert and not shared_expert:
            raise ValueError("gate_shared_expert=true requires the option shared_expert.")
        self.n_experts = n_experts
        self.top_k = top_k
        self.balance = balance
        self.normalize = normalize is not False
        self.router_bias = bool(router_bias)
        self.gate_shared_expert = bool(gate_shared_expert)
        self.router = nn.Linear(emb_dim, n_experts, bias=self.router_bias)
        self.experts = nn.ModuleList(expert() for _ in range(n_experts))
        self.shared_feedforward = shared_expert() if shared_expert else None
        self.shared_gate = nn.Linear(emb_dim, 1, bias=False) if gate_shared_expert else None
        skipped_weight_count = (n_experts - top_k) * _count_linear_weights(self.experts[0])
        self.active_share = 1 - skipped_weight_count / _count_linear_weights(self)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        output = self.mix_experts(x, x, ctx)
        if self.shared_feedforward is None:
            return output
        shared_output = self.shared_feedforward(x, ctx)
        if self.shared_gate is not None:
            shared_output = shared_output * self.shared_gate(x).sigmoid()
        return output + shared_output

    def mix_experts(self, x: Tensor, router_input: Tensor, ctx: zoo.Context) -> Tensor:
        """Return the weighted sum of the outputs for `x` of the experts that `router_input` selects."""
        scores, weights, expert_indices = self.route_tokens(self.router(router_input.flatten(0, -2)).float())
        if self.training and self.balance:
            ctx.add_loss(self.balance * self._compute_balance_loss(scores, expert_indices, ctx.real))
        if len(weights) == 1:
            return self._mix_for_one_token(x, weights[0], expert_indices[0], ctx)
        return self._dispatch_tokens(x.flatten(0, -2), weights, expert_indices, ctx).view_as(x)

    def route_tokens(self, router_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores `[tokens, n_experts]`, and the selected weights and indices `[tokens, top_k]`."""
        scores = router_logits.softmax(-1)
        weights, expert_indices = scores.topk(self.top_k)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return scores, weights, expert_indices

    def _mix_for_one_token(self, x: Tensor, weights: Tensor, expert_indices: Tensor, ctx: zoo.Context) -> Tensor:
        """A decode step of one sequence needs no gather or scatter. The sum is in the order of `_dispatch_tokens`."""
        sorted_indices, ranks = expert_indices.sort()
        outputs = call_selected_modules(self.experts, sorted_indices, x, ctx)  # type: ignore[arg-type]
        first, *rest = [
            (output * weight).to(x.dtype) for output, weight in zip(outputs, weights[ranks, None], strict=True)
        ]
        return sum(rest, first)

    @graph_break
    def _dispatch_tokens(self, tokens: Tensor, weights: Tensor, expert_indices: Tensor, ctx: zoo.Context) -> Tensor:
        """Run each selected expert on its tokens. The sum is in the experts' order, whatever the batch."""
        assignments = defaultdict(list)  # For each expert, its indices into the flattened `[tokens, top_k]`.
        for flat_index, expert_index in enumerate(expert_indices.flatten().tolist()):
            assignments[expert_index].append(flat_index)
        weights = weights.reshape(-1, 1)
        output = torch.zeros_like(tokens)
        for expert_index in sorted(assignments):
            expert = self.experts[expert_index]
            flat_indices = torch.tensor(assignments[expert_index], device=tokens.device)
            token_indices = flat_indices // self.top_k
            weighted_output = expert(tokens[None, token_indices], ctx)[0] * weights[flat_indices]
            output.index_add_(0, token_indices, weighted_output.to(output.dtype))
        return output

    def _compute_balance_loss(self, scores: Tensor, expert_indices: Tensor, padding_mask: Tensor | None) -> Tensor:
        is_selected = torch.zeros_like(scores).scatter(1, expert_indices, 1.0)
        if padding_mask is not None:
            is_selected = is_selected[padding_mask.flatten()]
            scores = scores[padding_mask.flatten()]
        return self.n_experts * is_selected.mean(0) @ scores.mean(0)


class SigmoidExperts(MixtureOfExperts):
    """A mixture of experts that scores each expert independently, with a sigmoid (DeepSeek-V3).

    Args:
        n_groups: The number of equal groups of experts. A group's score is the sum of its two best scores.
        top_groups: How many of the best groups a token may select experts from. Defaults to all.
        multiplier: The factor on the routed experts' weights.
        selection_bias: Whether a stored, untrained bias shifts the scores that select experts, and not their weights.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        *,
        expert: ExpertFactory = "gated",  # type: ignore[assignment]
        n_experts: ExpertCount = 4,
        top_k: Count = 2,
        balance: NonNegative = 0.01,
        normalize: bool = True,
        shared_expert: ExpertFactory | None = None,
        n_groups: Count = 1,
        top_groups: Count | None = None,
        multiplier: Positive = 1.0,
        selection_bias: bool = True,
    ) -> None:
        super().__init__(
            emb_dim,
            expert=expert,
            n_experts=n_experts,
            top_k=top_k,
            balance=balance,
            normalize=normalize,
            shared_expert=shared_expert,
        )
        self.n_groups = n_groups
        self.top_groups = top_groups or n_groups
        self.multiplier = multiplier
        if n_experts % n_groups:
            raise ValueError(f"n_experts {n_experts} is not a multiple of n_groups {n_groups}.")
        if self.top_groups > n_groups:
            raise ValueError(f"top_groups {top_groups} is more than n_groups {n_groups}.")
        if top_k > self.top_groups * n_experts // n_groups:
            raise ValueError(f"top_k {top_k} is more than the number of experts in top_groups {top_groups} groups.")
        self.selection_bias = nn.Buffer(torch.zeros(n_experts)) if selection_bias else None

    def route_tokens(self, router_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = router_logits.sigmoid()
        selection_scores = scores if self.selection_bias is None else scores + self.selection_bias
        if self.top_groups < self.n_groups:
            selection_scores = self._mask_unselected_groups(selection_scores)
        expert_indices = selection_scores.topk(self.top_k).indices
        weights = scores.gather(1, expert_indices)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return scores / (scores.sum(-1, keepdim=True) + 1e-20), weights * self.multiplier, expert_indices

    def _mask_unselected_groups(self, scores: Tensor) -> Tensor:
        grouped = scores.unflatten(-1, (self.n_groups, -1))  # [tokens, n_groups, group_size]
        group_scores = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        group_indices = group_scores.topk(self.top_groups).indices
        is_selected = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, group_indices, True)
        return grouped.masked_fill(~is_selected[..., None], -torch.inf).flatten(-2)


class NormalizedExperts(MixtureOfExperts):
    """Experts with their own norms on the router's input, their input and their output, and a learned scale each.

    It reads the residual stream directly, as the option `experts` of the block `per_layer` (Gemma 4).
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        norm: zoo.Factory[zoo.Norm],
        *,
        expert: ExpertFactory = "gated",  # type: ignore[assignment]
        n_experts: ExpertCount = 4,
        top_k: Count = 2,
        balance: NonNegative = 0.01,
    ) -> None:
        super().__init__(emb_dim, expert=expert, n_experts=n_experts, top_k=top_k, balance=balance)
        self.router_norm = norm()
        self.input_norm = norm()
        self.output_norm = norm()
        self.expert_scale = nn.Parameter(torch.ones(n_experts))

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        router_input = self.router_norm(x) * x.shape[-1] ** -0.5
        return self.output_norm(self.mix_experts(self.input_norm(x), router_input, ctx))

    def route_tokens(self, router_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, weights, expert_indices = super().route_tokens(router_logits)
        return scores, weights * self.expert_scale[expert_indices], expert_indices


def _count_linear_weights(module: nn.Module) -> int:
    return sum(layer.in_features * layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear))
