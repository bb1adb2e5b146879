"""Opens the model that a run trains. For sharded training, its blocks are loaded one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zoo.config.training_options import parse_training_config
from zoo.hardware import resolve_device
from zoo.model.addresses import get_part_metadata, parse_layer_address
from zoo.model.block_wrapping import LayerDependencies, find_layer_dependencies
from zoo.pretrained.loading import build, load, load_deferred, outline
from zoo.pretrained.model import Model
from zoo.registry.registry import Registry
from zoo.training.parallel import count_launched_processes

type AddressFilter = Callable[[str], bool]


@dataclass(frozen=True)
class ModelSource:
    """The model of a run, and what the run may do with it."""

    model: Model

    is_disposable: bool = False
    """Whether the model may be sharded in place, because no caller refers to it and the result is saved."""

    fill_weights: Callable[[AddressFilter], None] | None = None
    """Loads the tensors at the selected addresses. If it is set, the blocks have no weights until `load_block`."""

    layer_dependencies: LayerDependencies | None = None
    """Set together with `fill_weights`, since a model whose blocks are on another device cannot run."""

    def load_block(self, block: nn.Module, device: torch.device) -> None:
        """Make sure that `block` has its weights, on `device`."""
        if self.fill_weights is not None:
            metadata = get_part_metadata(block)
            assert metadata is not None
            layer_prefix = metadata.address.removesuffix("block")
            self.fill_weights(lambda address: address.startswith(layer_prefix))
            block.to(device)


def open_model_source(
    name: str | Path,
    registry: Registry,
    options: Mapping[str, Any],
    *,
    has_output: bool,
    device: str | torch.device = "cpu",
    allow_pickle: bool = False,
    overrides: Mapping[str, Any] = {},
) -> ModelSource:
    """Load the model `name` in float32, or build it if it has no weights or `options` say `from_scratch`."""
    variant = outline(name, registry=registry, **overrides).variant
    from_scratch = variant.weights is None or bool(options.get("from_scratch"))
    arguments = {"registry": registry, "seed": options.get("seed", 0), **overrides}

    if has_output and count_launched_processes() > 1:
        model, fill_weights = load_deferred(name, from_scratch=from_scratch, allow_pickle=allow_pickle, **arguments)
        if _can_defer_blocks(model, options, from_scratch):
            fill_weights(lambda address: parse_layer_address(address) is None)
            layer_dependencies = find_layer_dependencies(model)
            _move_all_but_blocks(model, resolve_device(device))
            return ModelSource(model, True, fill_weights, layer_dependencies)

    if from_scratch:
        return ModelSource(build(name, device=device, **arguments), is_disposable=has_output)
    return ModelSource(load(name, device=device, allow_pickle=allow_pickle, **arguments), is_disposable=has_output)


def _can_defer_blocks(model: Model, option_table: Mapping[str, Any], from_scratch: bool) -> bool:
    """Return whether the run shards the model, and nothing reads or replaces its weights before that."""
    options = parse_training_config(model.registry, model.variant.training, option_table)
    is_compressed = any(transform["type"] in ("quantized", "sparse") for transform in model.transforms)
    is_rebuilt = model.tokenizer.is_blank or (options.from_scratch and not from_scratch)
    trainer_receives_model = "model" in options.trainer.signature.injected_parameters
    return options.parallel != "ddp" and not (
        is_compressed or is_rebuilt or trainer_receives_model or options.adapter_only
    )


def _move_all_but_blocks(model: Model, device: torch.device) -> None:
    block_modules = {module for block in model.get_blocks() for module in block.modules()}
    for module in model.modules():
        if module not in block_modules:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.data.to(device)
