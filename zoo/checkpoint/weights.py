"""Reads a checkpoint's weights by address, with any adapters merged into them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from zoo.checkpoint.reader import Checkpoint, open_checkpoint
from zoo.checkpoint.repository import Files
from zoo.checkpoint.tensor_mapping import list_skipped_names, map_tensors_to_addresses
from zoo.checkpoint.tensors import LazyTensors, open_tensors
from zoo.checkpoint.transforms import fingerprint_tensors, sample_tensor
from zoo.errors import ZooError, add_error_context, format_truncated_list
from zoo.model.addresses import collect_weights
from zoo.model.assembly import build_meta_model
from zoo.model.transformer import Transformer
from zoo.quantization.packed import Packed
lazy from zoo.checkpoint.peft_adapter import PeftAdapter

MAX_ADAPTER_DEPTH = 32


@dataclass
class CheckpointWeights:
    """A checkpoint's tensors, none of which is read until its function is called."""

    tensors: LazyTensors
    """By address, tied ones included."""

    transforms: list[dict[str, Any]]
    """The transforms of the loaded model. A merged adapter is not among them."""

    skipped_names: list[str] = field(default_factory=list)
    """The stored tensors that are not part of the text model."""

    unmerged_sources: list[LazyTensors] = field(default_factory=list)
    """If an adapter is merged into `tensors`, the stored tensors of its base and of every adapter in the chain."""

    def compute_fingerprint(self, model: Transformer) -> str:
        """Return a digest of the stored values. Merged ones are not used: their rounding differs between CPUs."""
        if not self.unmerged_sources:
            return self.compute_merged_fingerprint(model)
        return fingerprint_tensors(
            (name, source[name]()) for source in self.unmerged_sources for name in sorted(source)
        )

    def compute_merged_fingerprint(self, model: Transformer) -> str:
        """Return a digest of the values that `model` would load."""
        return fingerprint_tensors((address, self.tensors[address]()) for address in collect_weights(model))


def read_weights(checkpoint: Checkpoint, model: Transformer, allow_pickle: bool, depth: int = 0) -> CheckpointWeights:
    """Match the checkpoint's tensors to the addresses of `model`, which is the checkpoint's own variant.

    Raises:
        ZooError: If the tensors do not match, or if the base of an adapter has changed since it was trained.
    """
    stored_tensors = checkpoint.imported_tensors
    if stored_tensors is None:
        stored_tensors = open_tensors(checkpoint.files, allow_pickle)
    if checkpoint.peft_files is not None:
        return _read_peft_weights(checkpoint, checkpoint.peft_files, stored_tensors, model, allow_pickle)
    adapter = next((transform for transform in checkpoint.transforms if transform["type"] == "adapter"), None)
    transforms = [transform for transform in checkpoint.transforms if transform is not adapter]
    if adapter is None:
        tensors = map_tensors_to_addresses(stored_tensors, checkpoint.family, model, str(checkpoint.files))
        weights = CheckpointWeights(tensors, transforms, list_skipped_names(stored_tensors, checkpoint.family))
    else:
        base_weights = _read_adapter_base(checkpoint, adapter, model, allow_pickle, depth)
        with add_error_context(str(checkpoint.files)):
            tensors = _merge_adapter(base_weights.tensors, stored_tensors)
        sources = [*(base_weights.unmerged_sources or [base_weights.tensors]), stored_tensors]
        weights = CheckpointWeights(tensors, transforms, base_weights.skipped_names, sources)
    return weights


def build_adapter_transform(model: Transformer) -> dict[str, Any]:
    """Return the transform with which an adapter that is saved alone refers to the checkpoint of `model`.

    Raises:
        ZooError: If the weights of `model` are not those of its checkpoint, so that the adapter would not load.
    """
    if not model.variant.weights:
        raise ZooError(f"{model.variant.name} was not loaded from a checkpoint that an adapter could refer to.")
    checkpoint = open_checkpoint(model.variant.weights, model.registry)
    meta_model = build_meta_model(Transformer, model.variant, model.registry)
    weights = read_weights(checkpoint, meta_model, allow_pickle=True)  # `model` was already loaded from these files.
    for address, weight in collect_weights(model).items():
        stored_sample = sample_tensor(weights.tensors[address]())
        if not torch.allclose(sample_tensor(weight), stored_sample, rtol=1e-5, atol=1e-6):
            raise ZooError(
                f"{address} differs from its value in {model.variant.weights}, so an adapter cannot refer to that "
                "checkpoint. Load the model in float32, or save it and load the saved copy."
            )
    location = (checkpoint.peft_files or checkpoint.files).location
    return {"type": "adapter", "base": location, "fingerprint": weights.compute_fingerprint(meta_model)}


def _read_peft_weights(
    checkpoint: Checkpoint, peft_files: Files, base_tensors: LazyTensors, model: Transformer, allow_pickle: bool
) -> CheckpointWeights:
    if checkpoint.imported_tensors is not None:
        raise ZooError(f"{peft_files}: a PEFT adapter requires a base in transformers' format, got {checkpoint.files}.")
    adapter = PeftAdapter(peft_files, allow_pickle)
    merged_tensors = adapter.merge_into(base_tensors, checkpoint.family, model)
    return CheckpointWeights(
        map_tensors_to_addresses(merged_tensors, checkpoint.family, model, str(checkpoint.files)),
        [*checkpoint.transforms, adapter.build_transform(checkpoint.files.location)],
        list_skipped_names(base_tensors, checkpoint.family),
        [base_tensors, adapter.tensors],
    )


def _read_adapter_base(
    checkpoint: Checkpoint, adapter: dict[str, Any], model: Transformer, allow_pickle: bool, depth: int
) -> CheckpointWeights:
    if depth >= MAX_ADAPTER_DEPTH:
        raise ZooError(f"{checkpoint.files}: adapters form a cycle, or a chain of more than {MAX_ADAPTER_DEPTH}.")
    with add_error_context(f"the base model of {checkpoint.files}"):
        base = open_checkpoint(str(adapter.get("base")), model.registry)
    weights = read_weights(base, model, allow_pickle, depth + 1)
    expected_fingerprint = adapter.get("fingerprint", "")
    if weights.compute_fingerprint(model) == expected_fingerprint:
        return weights
    if weights.compute_merged_fingerprint(model) != expected_fingerprint:  # Older adapters record this one.
        raise ZooError(f"{checkpoint.files} is an adapter for {base.files}, whose weights have changed since.")
    return weights


def _merge_adapter(base: LazyTensors, factors: LazyTensors) -> LazyTensors:
    """An adapter stores `ADDRESS.up` and `ADDRESS.down`, whose product is added to the weight at `ADDRESS`."""
    addresses = [address for address in base if f"{address}.up" in factors and f"{address}.down" in factors]
    expected_names = {f"{address}.{factor}" for address in addresses for factor in ("up", "down")}
    if unexpected_names := sorted(factors.keys() - expected_names):
        raise ZooError(f"the adapter holds {format_truncated_list(unexpected_names)}, which fits no weight.")

    def read_merged_weight(address: str) -> Any:
        weight = base[address]()
        up = factors[f"{address}.up"]().float()
        down = factors[f"{address}.down"]().float()
        if up.ndim != 2 or (len(up), *down.shape) != (weight.shape[0], up.shape[1], weight.shape[1]):
            raise ZooError(f"the adapter's factors {list(up.shape)} and {list(down.shape)} do not fit {address}.")
        if isinstance(weight, Packed):
            return weight.attach_adapter(down, up)
        return weight.float() + up @ down

    return base | {address: partial(read_merged_weight, address) for address in addresses}
