"""AdamW and Muon."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import torch
from torch import Tensor, nn

import zoo
from zoo.plugin_api import distribute_like, gather_full_tensor, has_fast_bfloat16
from zoo_plugins.options import Positive, Rate

LAYER_ADDRESS = re.compile(r"(encoder|decoder)\.\d+\.")
MAX_STACKED_ELEMENTS = 2**25  # Bounds the temporary memory of one batch of Newton-Schulz iterations.
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class AdamW(zoo.Optimizer):
    """Adam with decoupled weight decay on matrices. Norms and biases are not decayed."""

    def __init__(self, lr: float, betas: tuple[float, float], weight_decay: float, *, eps: Positive = 1e-8) -> None:
        self.lr = lr
        self.betas = betas
        self.weight_decay = weight_decay
        self.eps = eps

    def __call__(self, parameters: Mapping[str, nn.Parameter]) -> list[torch.optim.Optimizer]:
        matrices = [parameter for parameter in parameters.values() if parameter.ndim >= 2]
        vectors = [parameter for parameter in parameters.values() if parameter.ndim < 2]
        groups = [{"params": matrices, "weight_decay": self.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        fused = not any(map(is_sharded, parameters.values()))  # The fused kernel cannot mix shards and plain tensors.
        return [torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=fused, foreach=False)]


class Muon(AdamW):
    """Muon for the matrices in the blocks, and AdamW for all other parameters, including every embedding table.

    Muon orthogonalizes each update. It is scaled to the size of AdamW's, so both use the same `lr`.
    """

    def __init__(
        self,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        model: zoo.Model | None = None,
        *,
        momentum: Rate = 0.95,
    ) -> None:
        super().__init__(lr, betas, weight_decay)
        self.momentum = momentum
        self.embedding_tables = set() if model is None else set(iterate_embedding_tables(model))

    def __call__(self, parameters: Mapping[str, nn.Parameter]) -> list[torch.optim.Optimizer]:
        matrices = []
        adamw_parameters = {}
        for address, parameter in parameters.items():
            if parameter.ndim == 2 and LAYER_ADDRESS.match(address) and parameter not in self.embedding_tables:
                matrices.append(parameter)
            else:
                adamw_parameters[address] = parameter
        defaults = {"lr": self.lr, "weight_decay": self.weight_decay, "momentum": self.momentum}
        return [*super().__call__(adamw_parameters), OrthogonalMomentum([{"params": matrices}], defaults)]


class OrthogonalMomentum(torch.optim.Optimizer):
    """Muon's update. `torch.optim.Muon` always multiplies in bfloat16, which is slow on a CPU that emulates it."""

    supports_graph_capture = True
    found_inf: Tensor | None = None  # As in torch's fused optimizers, a nonzero value cancels the update.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameters in batch_by_shape(parameter for parameter in group["params"] if parameter.grad is not None):
                self._update_parameters(parameters, group)

    def _update_parameters(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update `parameters`, which have one shape."""
        for parameter in parameters:
            if "momentum" not in self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        nesterov_momenta = torch._foreach_lerp(gradients, momenta, group["momentum"])

        updates = orthogonalize_matrices(torch.stack([gather_full_tensor(tensor) for tensor in nesterov_momenta]))
        adamw_scale = 0.2 * max(parameters[0].shape) ** 0.5
        updates = updates * (group["lr"] * adamw_scale)
        if self.found_inf is not None:
            updates = updates.masked_fill(self.found_inf.bool(), 0)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(parameters, [distribute_like(*pair) for pair in zip(updates, parameters, strict=True)])


def orthogonalize_matrices(x: Tensor) -> Tensor:  # [matrices, rows, columns]
    """Return `x` with the singular values of each matrix moved towards 1 by Newton-Schulz iterations."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize_matrices(x.mT).mT.contiguous()
    dtype = torch.bfloat16 if has_fast_bfloat16(x.device) else x.dtype
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype).contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.float()


def batch_by_shape(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield lists of parameters that can be stacked. A sharded one is alone, since its update must be gathered."""
    parameters_by_shape = defaultdict[torch.Size, list[Tensor]](list)
    for parameter in parameters:
        if is_sharded(parameter):
            yield [parameter]
        else:
            parameters_by_shape[parameter.shape].append(parameter)
    for shape, same_shape in parameters_by_shape.items():
        batch_size = max(MAX_STACKED_ELEMENTS // shape.numel(), 1)
        yield from map(list, batched(same_shape, batch_size))  # noqa: B911


def iterate_embedding_tables(model: zoo.Model) -> Iterator[Tensor]:
    """Yield the weight of each `nn.Embedding`, and each bare parameter that has a row for every token."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            has_token_rows = parameter.shape[:1] == (model.variant["vocab_size"],)
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or (
                has_token_rows and not isinstance(module, nn.Linear)
            ):
                yield parameter


def is_sharded(parameter: Tensor) -> bool:
    """Return whether `parameter` is a distributed tensor."""
    return hasattr(parameter, "placements")
