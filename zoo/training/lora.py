"""Low-rank adaptation (LoRA) of linear layers, over float or quantized (QLoRA) weights."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.checkpoint.transforms import has_transform
from zoo.checkpoint.weights import build_adapter_transform
from zoo.config.training_options import TrainingOptions
from zoo.errors import ZooError, add_error_context
from zoo.model.addresses import parse_layer_address
from zoo.model.assembly import use_seed
from zoo.pretrained.model import Model
from zoo.quantization.packed import Packed


class LoRA(nn.Module):
    """Adds `scale * up @ down @ x` to a linear layer's output. `up` starts at zero, so the model starts unchanged.

    `down` and `up` are PEFT's `lora_A` and `lora_B`. With `is_sparse`, the weight's zeros stay zero.
    """

    def __init__(
        self, layer: nn.Linear, rank: int, is_sparse: bool, *, scale: float = 1.0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        device = layer.weight.device
        self.down = nn.Parameter((torch.randn(rank, layer.in_features) * layer.in_features**-0.5).to(device))
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank, device=device))
        self.scale = scale
        self.dropout = nn.Dropout(dropout)
        self.sparsity_mask = layer.weight != 0 if is_sparse else None

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Return `output` with the adapter's contribution. This is a forward hook for the layer."""
        x = self.dropout(inputs[0])
        if self.sparsity_mask is not None:
            return output + F.linear(x, self.compute_delta_weight())
        low_rank = F.linear(x, self.down).reshape(-1, len(self.down))  # [tokens, rank]
        flat_output = output.reshape(-1, len(self.up))
        return torch.addmm(flat_output, low_rank, self.up.T, alpha=self.scale).view_as(output)

    def compute_delta_weight(self) -> Tensor:
        """Return what merging adds to the layer's weight."""
        delta_weight = self.scale * self.up @ self.down
        return delta_weight if self.sparsity_mask is None else delta_weight * self.sparsity_mask

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Return the factors as a saved adapter holds them, with the scale multiplied into `up`."""
        return {"down": self.down.detach(), "up": self.scale * self.up.detach()}


def create_adapters(model: Model, layers: Mapping[str, nn.Linear], options: TrainingOptions) -> dict[str, LoRA]:
    """Return a seeded adapter for each of `layers` that `options.lora_targets` selects, by the layer's address.

    Raises:
        ZooError: If a target pattern matches no layer.
    """
    is_sparse = has_transform(model, "sparse")
    scale = _get_alpha(options) / options.lora_rank
    with use_seed(options.seed, "lora"):
        return {
            address: LoRA(layers[address], options.lora_rank, is_sparse, scale=scale, dropout=options.lora_dropout)
            for address in _select_targets(list(layers), options.lora_targets)
        }


def list_saved_transforms(model: Model, options: TrainingOptions) -> list[dict[str, Any]]:
    """Return the transforms for the manifest of the trained model. Call it before training changes `model`.

    Raises:
        ZooError: If `options.adapter_only` is set, and an adapter could not refer to the model's weights.
    """
    if not options.lora:
        return list(model.transforms)
    transforms = [*model.transforms, _build_lora_transform(model, options)]
    if options.adapter_only:
        with add_error_context("adapter_only"):
            transforms.append(build_adapter_transform(model))
    return transforms


@torch.no_grad()
def merge_adapters(model: Model, adapters: Mapping[str, LoRA], options: TrainingOptions) -> None:
    """Make `adapters` part of `model`. A quantized weight keeps its adapter unmerged, since rounding would erase it."""
    layers = model.linear_layers()
    for address, adapter in adapters.items():
        weight = layers[address].weight
        if isinstance(weight, Packed):
            model.set_weight(f"{address}.weight", weight.attach_adapter(**adapter.get_stored_tensors()))
        else:
            weight += adapter.compute_delta_weight()
    if adapters:
        model.transforms = [*model.transforms, _build_lora_transform(model, options)]


def _get_alpha(options: TrainingOptions) -> float:
    return options.lora_alpha or options.lora_rank


def _build_lora_transform(model: Model, options: TrainingOptions) -> dict[str, Any]:
    """Return the record from which the `peft` exporter recovers the adapter."""
    transform = {
        "type": "lora",
        "rank": options.lora_rank,
        "alpha": _get_alpha(options),
        "dropout": options.lora_dropout,
    }
    return transform | ({"base": model.variant.weights} if model.variant.weights else {})


def _select_targets(addresses: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """A pattern selects an address if it matches a run of its dot-separated components."""
    selected_addresses = set() if patterns else set(addresses)
    for pattern in patterns:
        matches = {address for address in addresses if fnmatchcase(f".{address}.", f"*.{pattern}.*")}
        if not matches:
            layer_names = dict.fromkeys(parsed[2] for parsed in map(parse_layer_address, addresses) if parsed)
            raise ZooError(
                f'lora_targets: "{pattern}" matches no linear layer. The blocks have: {", ".join(layer_names)}.'
            )
        selected_addresses |= matches
    return [address for address in addresses if address in selected_addresses]
