"""Statistics of a linear layer's inputs: how much each affects the loss, and how well the others predict it."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

import zoo
from zoo.plugin_api import compute_cross_entropy

DAMPING = 0.03  # As a fraction of the mean variance. It regularizes the fit on a small sample.


class InputStatistics:
    def __init__(self) -> None:
        self.token_count = 0
        self.input_sum = torch.tensor(0.0)  # Becomes [in_features].
        self.input_products = torch.tensor(0.0)  # Becomes [in_features, in_features].
        self.loss_effects: list[Tensor] = []  # Each is [sequences, in_features].

    def add_batch(self, x: Tensor, loss_gradient: Tensor) -> None:  # Both are [sequences, time, in_features].
        rows = x.flatten(0, 1).float()
        self.token_count += len(rows)
        self.input_sum = self.input_sum + rows.sum(0)
        self.input_products = self.input_products + rows.T @ rows
        self.loss_effects.append(((x - x.mean((0, 1))) * loss_gradient).sum(1))

    def compute_importance(self, unit_count: int) -> Tensor:
        """Return, for each unit, the first-order change in the loss if its inputs were fixed at their mean."""
        return torch.cat(self.loss_effects).unflatten(1, (unit_count, -1)).sum(2).abs().mean(0)

    @torch.no_grad()
    def refit_layer(self, layer: nn.Linear, kept_inputs: Tensor) -> dict[str, Tensor]:
        """Return the parameters with which `kept_inputs` alone best reproduce the layer's output (least squares)."""
        mean = self.input_sum / self.token_count
        if layer.bias is None:  # Only a bias can represent a constant.
            mean = torch.zeros_like(mean)
        covariance = (self.input_products / self.token_count - mean.outer(mean))[kept_inputs]
        kept_covariance = covariance[:, kept_inputs]
        kept_covariance.diagonal().add_(DAMPING * kept_covariance.diagonal().mean() + 1e-12)

        removed_weight = layer.weight.float().index_fill(1, kept_inputs, 0)
        correction = torch.linalg.solve(kept_covariance, covariance @ removed_weight.T).T
        parameters = {"weight": layer.weight[:, kept_inputs] + correction}
        if layer.bias is not None:
            parameters["bias"] = layer.bias + removed_weight @ mean - correction @ mean[kept_inputs]
        return {name: tensor.to(layer.weight.dtype).contiguous() for name, tensor in parameters.items()}


def collect_input_statistics(
    model: zoo.Model, batches: list[zoo.Batch], layers: dict[str, nn.Linear]
) -> dict[str, InputStatistics]:
    """Run the batches forward and backward, and return the statistics of each of `layers`."""
    statistics: dict[nn.Module, InputStatistics] = {layer: InputStatistics() for layer in layers.values()}
    calls: list[tuple[nn.Module, Tensor]] = []  # A looped stack calls a layer several times.
    with ExitStack() as hooks, torch.enable_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, args: calls.append((module, args[0]))))
        for batch in batches:
            calls.clear()
            loss = compute_cross_entropy(model, model.compute_hidden_states(**batch.inputs), batch)
            gradients = torch.autograd.grad(loss, [x for _, x in calls])
            for (module, x), gradient in zip(calls, gradients, strict=True):
                statistics[module].add_batch(x.detach(), gradient)
    return {address: statistics[layer] for address, layer in layers.items()}
