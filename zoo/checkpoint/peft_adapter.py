"""Merges a LoRA adapter in PEFT's format into the tensors of its base checkpoint, under their stored names."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.repository import Files
from zoo.checkpoint.tensors import LazyTensors, open_tensors
from zoo.errors import ZooError, add_error_context
from zoo.interfaces.formats import Family
from zoo.model.addresses import collect_tensors
from zoo.model.transformer import Transformer

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
KEY_PREFIX = "base_model.model."
FACTOR_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<factor>A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
APPLIED_SETTINGS = frozenset({"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"})
# These only describe the adapter, affect training alone, or are evident from its tensors.
HARMLESS_SETTINGS = frozenset({
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_dropout",
    "megatron_core", "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "revision",
    "runtime_config", "target_modules", "task_type",
})  # fmt: skip
# Other initializations, such as PiSSA, also change the base weights.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class PeftAdapter:
    """The LoRA adapter in `files`.

    Raises:
        ZooError: If it is another kind of adapter, or has a setting that merging would not reproduce.
    """

    def __init__(self, files: Files, allow_pickle: bool = False) -> None:
        self.files = files
        self.config = files.read_json(ADAPTER_CONFIG)
        with add_error_context(f"{files}: {ADAPTER_CONFIG}"):
            _validate_config(self.config)
        self.tensors = open_tensors(files, allow_pickle, ADAPTER_WEIGHTS)

    def build_transform(self, base_location: str) -> dict[str, Any]:
        """Return the model's record of the adapter, from which it can be exported again."""
        rank = self.config["r"]
        alpha = self.config["lora_alpha"] * (rank**0.5 if self.config.get("use_rslora") else 1)
        dropout = self.config.get("lora_dropout") or 0.0
        return {"type": "lora", "base": base_location, "rank": rank, "alpha": alpha, "dropout": dropout}

    def merge_into(self, base_tensors: LazyTensors, family: Family, model: Transformer) -> LazyTensors:
        """Return `base_tensors` with the adapter merged, in float32. `model` is the base checkpoint's own variant."""
        layouts = _StoredLayouts(family, model)
        stored_names = {layouts.remove_prefix(name): name for name in base_tensors}
        base_readers = {short_name: base_tensors[name] for short_name, name in stored_names.items()}
        for tied_names in layouts.tied_name_groups:
            if available_name := next((name for name in tied_names if name in base_readers), None):
                base_readers = dict.fromkeys(tied_names, base_readers[available_name]) | base_readers

        readers = dict(base_readers)
        factors_by_module = defaultdict[str, dict[str, Callable[[], Any]]](dict)
        with add_error_context(str(self.files)):
            for key, read_tensor in self.tensors.items():
                name = key.removeprefix(KEY_PREFIX)
                if match := FACTOR_KEY.fullmatch(name):
                    factors_by_module[match["module"]][match["factor"]] = read_tensor
                else:  # a whole tensor, from `modules_to_save` or `bias`
                    readers[layouts.find_name(name.replace(".base_layer.", "."), readers)] = read_tensor
            for module_name, factors in factors_by_module.items():
                name = layouts.find_name(f"{module_name}.weight", readers)
                is_transposed = name in layouts.transposed_names or "embedding_A" in factors
                readers[name] = partial(self._merge_weight, module_name, readers[name], factors, is_transposed)
            changed_readers = {name: reader for name, reader in readers.items() if reader is not base_readers[name]}
            for tied_names in layouts.tied_name_groups:
                if changed_readers.keys() & set(tied_names):
                    _check_still_tied(tied_names, readers)
        return base_tensors | {stored_names.get(name, name): reader for name, reader in changed_readers.items()}

    def _merge_weight(
        self,
        module_name: str,
        read_weight: Callable[[], Any],
        factors: Mapping[str, Callable[[], Any]],
        is_transposed: bool,
    ) -> Tensor:
        weight: Tensor = read_weight().float()
        weight = weight.T if is_transposed else weight  # [out_features, in_features]
        tensors = {name.removeprefix("embedding_"): read_factor().float() for name, read_factor in factors.items()}
        if not tensors.keys() >= {"A", "B"}:
            raise ZooError(f"{self.files}: {module_name} needs both lora_A and lora_B.")
        down, up = tensors["A"], tensors["B"]
        rank = len(down)
        if down.shape != (rank, weight.shape[1]) or up.shape != (len(weight), rank):
            raise ZooError(
                f"{self.files}: the factors {list(up.shape)} and {list(down.shape)} of {module_name} do not fit its "
                f"weight {list(weight.shape)}. The adapter belongs to another base model."
            )
        scale = self._get_alpha(module_name) / (rank**0.5 if self.config.get("use_rslora") else rank)
        merged_weight = weight + scale * up @ down
        if "magnitude_vector" in tensors:  # DoRA
            merged_weight *= (tensors["magnitude_vector"] / merged_weight.norm(dim=1))[:, None]
        return merged_weight.T if is_transposed else merged_weight

    def _get_alpha(self, module_name: str) -> float:
        for pattern, alpha in (self.config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
                return alpha
        return self.config["lora_alpha"]


class _StoredLayouts:
    """How a family stores the tensors of a model. Names are without the family's optional prefix."""

    def __init__(self, family: Family, model: Transformer) -> None:
        self.prefix = family.prefix
        self.transposed_names: set[str] = set()
        names_by_tensor = defaultdict[int, list[str]](list)
        for address, tensor in collect_tensors(model, tied=True).items():
            stored = family.stored(address, model)
            names = [self.remove_prefix(name) for name in stored.names]
            if names and names[0] not in names_by_tensor[id(tensor)]:
                names_by_tensor[id(tensor)].append(names[0])
            if tensor.ndim == 2:
                pieces = stored.write(torch.empty(tensor.shape, device="meta"))
                self.transposed_names.update(
                    name for name, piece in zip(names, pieces, strict=True) if _is_transposed_view(piece)
                )
        self.tied_name_groups = [names for names in names_by_tensor.values() if len(names) > 1]

    def remove_prefix(self, name: str) -> str:
        return name.removeprefix(self.prefix)

    def find_name(self, name: str, base_tensors: LazyTensors) -> str:
        if self.remove_prefix(name) not in base_tensors:
            raise ZooError(f"the adapter changes {name}, which its base model does not have in transformers' format.")
        return self.remove_prefix(name)


def _is_transposed_view(weight: object) -> bool:
    """Return whether `weight`, which `Stored.write` made of a contiguous matrix, is `[in_features, out_features]`."""
    return isinstance(weight, Tensor) and weight.ndim == 2 and weight.stride(0) < weight.stride(1)


def _validate_config(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ZooError(f'peft_type must be "LORA", got {config.get("peft_type")!r}.')
    for name in ("r", "lora_alpha"):
        if not isinstance(config.get(name), int | float) or config[name] <= 0:
            raise ZooError(f"{name} must be a positive number, got {config.get(name)!r}.")
    unsupported_names = [name for name in config.keys() - APPLIED_SETTINGS - HARMLESS_SETTINGS if config[name]]
    if config.get("init_lora_weights", True) not in SUPPORTED_INITIALIZATIONS:
        unsupported_names.append("init_lora_weights")
    if unsupported_names:
        name = min(unsupported_names)
        raise ZooError(
            f"{name}={config[name]!r:.60} is not supported. Merge the adapter with PEFT, and load the result."
        )
    for pattern in config.get("alpha_pattern") or ():
        try:
            re.compile(pattern)
        except re.PatternError as error:
            raise ZooError(f"alpha_pattern: {pattern!r} is not a regular expression: {error}.") from None


def _check_still_tied(tied_names: list[str], readers: LazyTensors) -> None:
    first_tensor = readers[tied_names[0]]().float()
    for name in tied_names[1:]:
        if not torch.equal(first_tensor, readers[name]().float()):
            raise ZooError(
                f"the adapter makes {tied_names[0]} and {name} differ, and its base model ties them. "
                "Set tie_word_embeddings to false in a copy of the base model that stores both."
            )
