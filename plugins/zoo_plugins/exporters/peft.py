"""Writes a LoRA-tuned model as an adapter in PEFT's format."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import zoo
from zoo.plugin_api import dequantize_model, write_json, write_tensors
from zoo_plugins.exporters.architecture_match import find_matching_architecture
from zoo_plugins.options import Count

KEY_PREFIX = "base_model.model."
OVERSAMPLING = 8  # extra dimensions that make the randomized SVD accurate
ROUNDING_TOLERANCE = 1e-6  # of the norm of the weight and of the update, for the rounding errors of float32


class PeftExporter(zoo.Exporter):
    """A LoRA adapter that PEFT applies to the base model. `base` and `rank` default to those of the training run.

    The adapter is recovered by factorizing the difference from the base weights, in transformers' layout. That works
    whether the model was saved merged or as an adapter, and however either side fuses its projections.
    """

    exports_adapters = True

    def __init__(self, *, base: str | None = None, rank: Count | None = None) -> None:
        self.base = base
        self.rank = rank

    def write(self, model: zoo.Model, path: Path) -> None:
        records = [transform for transform in model.transforms if transform["type"] == "lora"]
        first_record: dict[str, Any] = records[0] if records else {"rank": 1, "alpha": 1, "dropout": 0.0}
        base_location = self.base or first_record.get("base")
        rank = self.rank or sum(record["rank"] for record in records)
        if not base_location or not rank:
            raise zoo.ZooError(
                f"{model.variant.name} has no record of LoRA training from a checkpoint. If it was trained so, pass "
                "--option base=MODEL --option rank=RANK."
            )
        scale = first_record["alpha"] / first_record["rank"]

        tensors = {}
        module_ranks = {}
        has_transposed_weights = False
        for name, (weight, base_weight, layer_count) in _find_changed_weights(model, base_location).items():
            if weight.stride(0) < weight.stride(1):  # a view of our matrix as [in_features, out_features]
                weight, base_weight = weight.T, base_weight.T
                has_transposed_weights = True
            module_name = name.removesuffix(".weight")
            module_ranks[module_name] = rank * layer_count
            up, down = _factorize_update(name, weight, base_weight, module_ranks[module_name])
            tensors[f"{KEY_PREFIX}{module_name}.lora_A.weight"] = down
            tensors[f"{KEY_PREFIX}{module_name}.lora_B.weight"] = up / scale
        rank_pattern = {name: module_rank for name, module_rank in module_ranks.items() if module_rank != rank}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if model.encoder is None else "SEQ_2_SEQ_LM",
            "r": rank,
            "lora_alpha": scale * rank,
            "lora_dropout": first_record["dropout"],
            "target_modules": list(module_ranks),
            "rank_pattern": rank_pattern,
            "alpha_pattern": {name: scale * module_rank for name, module_rank in rank_pattern.items()},
            "fan_in_fan_out": has_transposed_weights,
            "inference_mode": True,
        }
        path.mkdir()
        write_json(path / "adapter_config.json", config | _describe_base(base_location))
        write_tensors(path, tensors, "adapter_model.safetensors")


def _find_changed_weights(model: zoo.Model, base_location: str) -> dict[str, tuple[Tensor, Tensor, int]]:
    """Return each weight that differs from the base model's, by its name in transformers.

    It comes with the base model's weight, and with the number of our layers that it fuses, whose ranks add up.
    """
    base_model = zoo.load(base_location, registry=model.registry)
    dequantize_model(base_model)
    tensors = model.tensors()
    base_tensors = base_model.tensors()
    if _describe_architecture(model) != _describe_architecture(base_model):
        raise zoo.ZooError(f"{model.variant.name} has another architecture than its base model {base_location}.")

    linear_addresses = [f"{address}.weight" for address in model.linear_layers()]
    for address, tensor in tensors.items():
        if address not in linear_addresses and not torch.equal(tensor.cpu(), base_tensors[address]):
            raise zoo.ZooError(f"{address} differs from {base_location}, which a LoRA adapter cannot express.")
    family = _find_family(base_model)
    weights = family.build_state_dict({address: tensors[address].cpu() for address in linear_addresses}, base_model)
    base_weights = family.build_state_dict({address: base_tensors[address] for address in linear_addresses}, base_model)
    changed_names = [name for name in weights if not torch.equal(weights[name], base_weights[name])]
    if not changed_names:
        raise zoo.ZooError(f"{model.variant.name} has the same weights as {base_location}, so there is no adapter.")
    for name in changed_names:
        if weights[name].ndim != 2 or not name.endswith(".weight"):
            raise zoo.ZooError(f"{name} has changed, and is not the weight of a linear layer in transformers.")
    layer_counts = Counter(name for address in linear_addresses for name in family.stored(address, base_model).names)
    return {name: (weights[name], base_weights[name], layer_counts[name]) for name in changed_names}


def _find_family(base_model: zoo.Model) -> zoo.Family:
    """Return the family whose tensor names PEFT will see: the checkpoint's own, or the one that `hf` exports it as."""
    registry = base_model.registry
    model_type = base_model.load_report.model_type if base_model.load_report else None
    if model_type in registry.list_names("family"):
        return registry.create_part("family", model_type)
    return find_matching_architecture(base_model, "peft", registry.list_names("family")).family


def _describe_architecture(model: zoo.Model) -> dict[str, object]:
    part_names = {address: part.choice.name for address, part in model.get_parts().items()}
    return {**part_names, **{address: tensor.shape for address, tensor in model.tensors().items()}}


def _factorize_update(name: str, weight: Tensor, base_weight: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return `[out_features, rank]` and `[rank, in_features]` matrices whose product is `weight - base_weight`."""
    update = weight.float() - base_weight
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, singular_values, right = torch.svd_lowrank(update, q=min(rank + OVERSAMPLING, *update.shape))
    root_values = singular_values[:rank].sqrt()
    padding = (0, rank - len(root_values))  # for a layer that is narrower than the rank
    up = F.pad(left[:, :rank] * root_values, padding)
    down = F.pad(right[:, :rank] * root_values, padding).T
    if (update - up @ down).norm() > ROUNDING_TOLERANCE * (base_weight.norm() + 10 * update.norm()):
        raise zoo.ZooError(
            f"the change of {name} from the base model has a rank above {rank}. Export a float32 model that only LoRA "
            "has changed, or pass a higher --option rank=RANK."
        )
    return up, down


def _describe_base(location: str) -> dict[str, Any]:
    """Return the keys of PEFT's config that name the base model."""
    if zoo.Files.open_location(location).find_file("zoo.toml"):
        logging.getLogger("zoo").warning("To use the adapter in PEFT, also export its base %s as hf.", location)
    name, _, revision = (location, "", "") if Path(location).exists() else location.partition("@")
    return {"base_model_name_or_path": name, "revision": revision or None}
