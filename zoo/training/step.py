"""One optimizer step: gradients, clipping and the update, with a single host synchronization."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo.interfaces.training import Batch
from zoo.training.address_patterns import match_addresses
from zoo.training.parallel import distribute_like, get_local_shard
from zoo.training.strategies import Strategy

CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class StepResult:
    """The loss and the gradient norms of a step, before clipping."""

    loss: float
    gradient_norms: dict[str, float]

    @property
    def gradient_norm(self) -> float:
        """The norm of all gradients together."""
        return math.hypot(*self.gradient_norms.values())

    @property
    def is_finite(self) -> bool:
        """Whether the loss and all gradients are finite. If not, the step has not changed the weights."""
        return math.isfinite(self.loss + self.gradient_norm)


class TrainingStep:
    """Runs steps on an active `strategy`. The host reads the gradient norm, and then decides on the update."""

    prefers_static_shapes = False
    """Whether steps are faster if batches are padded to a few fixed widths."""

    def __init__(self, strategy: Strategy, optimizers: list[torch.optim.Optimizer]) -> None:
        self.strategy = strategy
        self.options = strategy.module.options
        self.optimizers = optimizers
        self.groups: list[dict[str, Any]] = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.peak_learning_rates: list[float] = [group["lr"] for group in self.groups]
        self.pruned_masks = {
            address: distribute_like(mask, strategy.parameters[address])
            for address, mask in strategy.module.pruned_masks.items()
            if address in strategy.parameters
        }

    def run(self, batch: Batch, term_count: float, lr_multiplier: float) -> StepResult:
        """Train on `batch`, which is on the host. Its summed loss is divided by `term_count`."""
        device_term_count = torch.full((), term_count, dtype=torch.float32, device=self.strategy.device)
        statistics = self.strategy.compute_gradients(self.strategy.move_to_device(batch), device_term_count)
        result = self._read_result(statistics)
        if result.is_finite:
            for group, peak_learning_rate in zip(self.groups, self.peak_learning_rates, strict=True):
                group["lr"] = peak_learning_rate * lr_multiplier
            if 0 < self.options.clip < result.gradient_norm:
                self._scale_gradients(self.options.clip / (result.gradient_norm + CLIP_EPSILON))
            self._update_parameters()
        return result

    def _read_result(self, statistics: Tensor) -> StepResult:
        """Copy the result of `Strategy.compute_gradients` to the host. This is the step's only synchronization."""
        loss, *squared_norms = statistics.tolist()
        return StepResult(loss, dict(zip(self.strategy.trained_addresses, map(math.sqrt, squared_norms), strict=True)))

    def _scale_gradients(self, scale: Tensor | float) -> None:
        parameters = self.strategy.parameters.values()
        gradients = [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, scale)

    @torch.no_grad()
    def _update_parameters(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for address, mask in self.pruned_masks.items():
            self.strategy.parameters[address].masked_fill_(mask, 0)


class DeviceSideStep(TrainingStep):
    """Queues a whole step before reading anything, so clipping and the check for non-finite values run on the device.

    Every optimizer must satisfy `supports_device_side_update`.
    """

    def __init__(self, strategy: Strategy, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__(strategy, optimizers)
        # The term count, and then the learning rate of each parameter group.
        is_cuda = strategy.device.type == "cuda"
        self.host_scalars = torch.zeros(1 + len(self.groups), dtype=torch.float32, pin_memory=is_cuda)
        self.device_scalars = self.host_scalars.to(strategy.device, copy=True)

    def run(self, batch: Batch, term_count: float, lr_multiplier: float) -> StepResult:
        self.host_scalars.numpy()[:] = [term_count, *(peak * lr_multiplier for peak in self.peak_learning_rates)]
        self.device_scalars.copy_(self.host_scalars, non_blocking=True)
        return self._read_result(self._queue_step(batch))

    def _queue_step(self, batch: Batch) -> Tensor:
        """Start a step on `batch`, which is on the host, and return the tensor that will hold its statistics."""
        return self._compute_step(self.strategy.move_to_device(batch))

    def _compute_step(self, batch: Batch) -> Tensor:
        term_count, *learning_rates = self.device_scalars.unbind()
        statistics = self.strategy.compute_gradients(batch, term_count)
        gradient_norm = statistics[1:].sum().sqrt()
        if self.options.clip:
            self._scale_gradients((self.options.clip / (gradient_norm + CLIP_EPSILON)).clamp(max=1.0))
        is_non_finite = (statistics[0] + gradient_norm).isfinite().logical_not().float()
        for optimizer in self.optimizers:
            vars(optimizer)["found_inf"] = is_non_finite  # The optimizer then skips the update, as for a `GradScaler`.
        for group, learning_rate in zip(self.groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        self._update_parameters()
        return statistics


def supports_device_side_update(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `optimizer` takes its `lr` and a `found_inf` flag as tensors, without reading them on the host."""
    is_fused_adamw = type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
    return bool(is_fused_adamw or vars(type(optimizer)).get("supports_graph_capture"))


def create_optimizers(strategy: Strategy) -> list[torch.optim.Optimizer]:
    """Return the optimizers for the parameters of an active `strategy`, with `lr_multipliers` applied."""
    module = strategy.module
    factory = module.options.optimizer.create_part(vars(module.options) | {"model": module.model})
    optimizers: list[torch.optim.Optimizer] = factory(strategy.parameters)

    # A pattern may match only frozen weights, so that a variant's multipliers also allow LoRA and `freeze`.
    addresses = [*module.model.tensors(), *strategy.trained_addresses]
    multipliers = {}
    for pattern, multiplier in (module.options.lr_multipliers or {}).items():
        for address in match_addresses(pattern, addresses, "lr_multipliers"):
            if address in strategy.parameters:
                multipliers[strategy.parameters[address]] = multiplier
    if multipliers:
        for optimizer in optimizers:
            _split_parameter_groups(optimizer, multipliers)
    return optimizers


def _split_parameter_groups(optimizer: torch.optim.Optimizer, multipliers: Mapping[Tensor, float]) -> None:
    """Split each group of `optimizer` by learning-rate multiplier, and scale the `lr` of the new groups."""
    new_groups = []
    for group in optimizer.param_groups:
        parameters_by_multiplier = defaultdict(list)
        for parameter in group["params"]:
            parameters_by_multiplier[multipliers.get(parameter, 1.0)].append(parameter)
        for multiplier, parameters in parameters_by_multiplier.items():
            new_groups.append(group | {"params": parameters, "lr": group["lr"] * multiplier})
    optimizer.param_groups[:] = new_groups
