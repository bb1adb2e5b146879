"""Pruners that remove whole layers, attention heads or neurons, so that the model becomes smaller."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import zoo
from zoo.plugin_api import compute_total_loss
from zoo_plugins.compression.input_statistics import collect_input_statistics

DEPTH_PRUNING_ROUNDS = 3  # A layer matters more once its neighbor is gone, so the rest are ranked again.

type Layer = tuple[str, int]  # A stack's name and an index.


class LayerPruner(zoo.Pruner):
    """Removes the decoder layers whose absence raises the loss least."""

    calibration_tokens = 2048

    def __init__(self, amount: float) -> None:
        self.amount = amount

    def prune(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        blocks = model.decoder.blocks
        removal_count = count_units_to_remove(self.amount, len(blocks), "layer")
        kept_layers = list(range(len(blocks)))
        removed_layers: list[int] = []

        def compute_loss_without(layer: int) -> float:
            with ExitStack() as hooks:
                for index in (*removed_layers, layer):
                    hooks.enter_context(blocks[index].register_forward_hook(lambda _, args, __: args[0]))
                return compute_total_loss(model, batches)[0]

        while len(removed_layers) < removal_count:
            round_size = min(math.ceil(removal_count / DEPTH_PRUNING_ROUNDS), removal_count - len(removed_layers))
            removed_layers += sorted(kept_layers, key=compute_loss_without)[:round_size]
            kept_layers = [index for index in kept_layers if index not in removed_layers]
        overrides: dict[str, Any] = {"decoder.keep_layers" if model.encoder else "keep_layers": kept_layers}
        return zoo.rebuild(model, **overrides)


class WidthPruner(zoo.Pruner):
    """Removes units from one part of each layer, ranked by their first-order effect on the loss.

    The layer that reads the units is then refitted by least squares, so that the rest compensate.

    Args:
        equal: Whether every layer keeps the same number of units, which other tools' formats require.
    """

    calibration_tokens = 16384
    part_kind: str
    unit_name: str
    output_layer_name: str  # The linear layer that reads the units.

    def __init__(self, amount: float, *, equal: bool = True) -> None:
        self.amount = amount
        self.equal = equal

    def count_units(self, part: Any) -> int:
        """Return the part's number of units, or 0 if its layout is unknown."""
        raise NotImplementedError

    def select_units(self, part: Any, kept_units: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the layer's new settings, and the rows to keep of each linear layer that produces the units."""
        raise NotImplementedError

    def round_unit_count(self, kept_count: int, original_count: int) -> int:
        return kept_count

    def prune(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        addresses = {
            (stack, index): f"{stack}.{index}.{self.part_kind}.0"
            for stack, config in model.variant.stacks.items()
            for index in range(len(config.layers))
        }
        parts = {address: self._get_prunable_part(model, address) for address in addresses.values()}
        output_layers = {address: getattr(part, self.output_layer_name) for address, part in parts.items()}
        statistics = collect_input_statistics(model, batches, output_layers)
        scores = {
            address: statistics[address].compute_importance(self.count_units(parts[address])) for address in parts
        }
        kept_units = self._rank_units(scores)

        tensors: dict[str, Tensor] = {}
        settings: dict[Layer, dict[str, Any]] = {}
        for layer, address in addresses.items():
            settings[layer], kept_rows = self.select_units(parts[address], kept_units[address])
            for name, rows in kept_rows.items():
                for parameter_name, parameter in getattr(parts[address], name).named_parameters():
                    tensors[f"{address}.{name}.{parameter_name}"] = parameter[rows]
            unit_width = output_layers[address].in_features // len(scores[address])
            kept_inputs = expand_to_channels(kept_units[address], unit_width)
            for name, tensor in statistics.pop(address).refit_layer(output_layers[address], kept_inputs).items():
                tensors[f"{address}.{self.output_layer_name}.{name}"] = tensor

        pruned_model = zoo.rebuild(model, tensors, **_convert_to_overrides(model, settings))
        assert pruned_model.load_report is not None
        for address in pruned_model.load_report.initialized:
            if address not in tensors:
                raise zoo.ZooError(
                    f"{self.unit_name}s cannot be pruned: the shape of {address} depends on their number."
                )
        return pruned_model

    def _get_prunable_part(self, model: zoo.Model, address: str) -> Any:
        part = model.get_parts().get(address)
        if not isinstance(getattr(part, self.output_layer_name, None), nn.Linear) or not self.count_units(part):
            raise zoo.ZooError(f"{address} does not have the standard layout, so it has no {self.unit_name}s to prune.")
        return part

    def _rank_units(self, scores: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the indices of the units to keep in each part, in ascending order."""
        normalized_scores = {address: part_scores / part_scores.norm() for address, part_scores in scores.items()}
        all_scores = torch.cat(list(normalized_scores.values())).sort().values
        threshold = all_scores[count_units_to_remove(self.amount, len(all_scores), self.unit_name)]
        kept_units = {}
        for address, part_scores in scores.items():
            if self.equal:
                removal_count = count_units_to_remove(self.amount, len(part_scores), self.unit_name)
            else:
                removal_count = int((normalized_scores[address] < threshold).sum())
            kept_count = self.round_unit_count(max(len(part_scores) - removal_count, 1), len(part_scores))
            kept_units[address] = part_scores.topk(kept_count).indices.sort().values
        return kept_units


class HeadPruner(WidthPruner):
    """Removes attention heads. Query heads that share a key head are removed together."""

    part_kind = "attention"
    unit_name = "head"
    output_layer_name = "out"

    def prune(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        if model.encoder is not None:
            raise zoo.ZooError(
                "heads cannot be pruned in an encoder-decoder model, whose cross-attention shares n_heads."
            )
        for address, part in model.get_parts().items():
            if isinstance(part, zoo.Position) and type(part).bias is not zoo.Position.bias:
                raise zoo.ZooError(f"heads cannot be pruned: {address} has a position bias for each head.")
        return super().prune(model, batches)

    def count_units(self, part: Any) -> int:
        # The other built-in attention parts tie their heads to further tensors, or to other layers.
        if part.choice.plugin == "gpt-zoo" and part.choice.name != "multi_head":
            return 0
        return part.options.get("n_kv_heads") or 0

    def select_units(self, part: Any, kept_units: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        group_size = part.n_heads // part.n_kv_heads
        query_rows = expand_to_channels(kept_units, group_size * part.head_dim)
        key_rows = expand_to_channels(kept_units, part.head_dim) + part.n_heads * part.head_dim
        value_rows = key_rows + part.n_kv_heads * part.head_dim
        settings = {
            "n_heads": group_size * len(kept_units),
            "head_dim": part.head_dim,
            "attention.n_kv_heads": len(kept_units),
        }
        return settings, {"qkv": torch.cat([query_rows, key_rows, value_rows])}


class NeuronPruner(WidthPruner):
    """Removes hidden units of the feed-forward parts. A wide layer keeps a multiple of 64, the quantization group."""

    part_kind = "feedforward"
    unit_name = "neuron"
    output_layer_name = "down"

    def count_units(self, part: Any) -> int:
        return part.options.get("hidden_dim") or 0

    def select_units(self, part: Any, kept_units: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        kept_rows = {name: kept_units for name in ("up", "gate") if hasattr(part, name)}
        return {"feedforward.hidden_dim": len(kept_units)}, kept_rows

    def round_unit_count(self, kept_count: int, original_count: int) -> int:
        return max(kept_count // 64, 1) * 64 if original_count >= 1024 else kept_count


def expand_to_channels(unit_indices: Tensor, unit_width: int) -> Tensor:
    return (unit_indices[:, None] * unit_width + torch.arange(unit_width, device=unit_indices.device)).flatten()


def count_units_to_remove(amount: float, unit_count: int, unit_name: str) -> int:
    removal_count = round(amount * unit_count)
    if removal_count == 0:
        raise zoo.ZooError(f"amount={amount} would remove no {unit_name} of {unit_count}.")
    if removal_count == unit_count:
        raise zoo.ZooError(f"amount={amount} would remove every {unit_name} of {unit_count}.")
    return removal_count


def _convert_to_overrides(model: zoo.Model, settings: dict[Layer, dict[str, Any]]) -> dict[str, Any]:
    """Return dotted keys. The first layer's values are also set for its stack, so equal layers need no tables."""
    overrides = {}
    for (stack, index), layer_settings in settings.items():
        prefix = f"{stack}." if model.encoder else ""
        for key, value in layer_settings.items():
            if index == 0:
                overrides[f"{prefix}{key}"] = value
            overrides[f"{prefix}layers.{index}.{key}"] = value
    return overrides
