"""Creates a variant's parts by the build rule, and assembles them into a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from zoo.config.variant import LayerConfig, StackConfig, Variant
from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.interfaces.modules import Block
from zoo.model.addresses import PartMetadata, derive_seed
from zoo.model.backbone import Backbone
from zoo.model.deferred_init import DeferredInitMode
from zoo.model.transformer import Transformer
from zoo.model.wiring import validate_wiring
from zoo.registry.part_config import PartConfig
from zoo.registry.registry import Registry
from zoo.registry.signature import Factory

MAX_PART_DEPTH = 8


def assemble_model[T: Transformer](
    model_class: type[T], variant: Variant, registry: Registry, seed: int = 0
) -> tuple[T, DeferredInitMode]:
    """Return the model, whose linear and embedding weights are still uninitialized, and their deferred fills."""
    with add_error_context(variant.name), DeferredInitMode() as deferred_init:
        builder = PartBuilder(_get_stack_arguments("decoder", variant.stacks["decoder"]), seed)
        embedding = builder.create_part(variant["embedding"], "embedding")
        backbones = {name: _create_backbone(name, config, seed) for name, config in variant.stacks.items()}
        head = builder.create_part(variant["head"], "head")
        model = model_class(variant, registry, embedding, backbones.get("encoder"), backbones["decoder"], head)
        validate_wiring(model)
    return model, deferred_init


def build_meta_model[T: Transformer](model_class: type[T], variant: Variant, registry: Registry) -> T:
    """Return the model on the meta device: its structure and shapes, with no memory for values."""
    try:
        with torch.device("meta"):
            return assemble_model(model_class, variant, registry)[0]
    except ZooError:  # A constructor may need real values. Any other error is raised again here.
        return assemble_model(model_class, variant, registry)[0]


@contextmanager
def use_seed(*key: object) -> Iterator[None]:
    """Seed torch's global generator from `key` inside the context, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield


@dataclass
class PartBuilder:
    """Calls constructors with `arguments` injected by name, and with a factory for each kind."""

    arguments: LayerConfig
    seed: int
    depth: int = 0

    def create_part(self, config: PartConfig, address: str, child_prefix: str | None = None) -> Any:
        """Create one part. The parts that it creates get addresses below `child_prefix`, or below `address`."""
        if self.depth > MAX_PART_DEPTH:
            raise ZooError(f"parts create each other recursively, or more than {MAX_PART_DEPTH} levels deep.")
        child_prefix = child_prefix or address
        injected_arguments = self.arguments | self._create_factories(self.arguments, child_prefix)
        with use_seed(self.seed, address):
            part = config.create_part(injected_arguments, **self._create_factories(config.options, child_prefix))
        part.zoo_origin = PartMetadata(address, config, self.arguments["layer"])
        return part

    def _create_factories(self, values: dict[str, Any], prefix: str) -> dict[str, Factory[Any]]:
        return {
            name: self._create_factory(value, f"{prefix}.{name}")
            for name, value in values.items()
            if isinstance(value, PartConfig)
        }

    def _create_factory(self, config: PartConfig, address: str) -> Factory[Any]:
        call_indices = count()

        def create_child(**sizes: Any) -> Any:
            known_names = [*self.arguments, *config.signature.injected_parameters]
            unknown_name = next((name for name in sizes if name not in known_names), None)
            if unknown_name is not None:
                suggestion = suggest_names(unknown_name, known_names)
                raise ZooError(f'{config.kind}() got the unknown size "{unknown_name}". {suggestion}')
            child_builder = PartBuilder(self.arguments | sizes, self.seed, self.depth + 1)
            return child_builder.create_part(config, f"{address}.{next(call_indices)}")

        return create_child


def _get_stack_arguments(name: str, config: StackConfig) -> LayerConfig:
    """Return the arguments of the parts outside the blocks, which count as the layer after the last one.

    `n_layers` is the depth before `keep_layers`, so that each kept part computes what it did.
    """
    depth = config.original_layer_count
    return config.settings | {"causal": name == "decoder", "n_layers": depth, "layer": depth}


def _create_backbone(name: str, config: StackConfig, seed: int) -> Backbone:
    settings = config.settings
    arguments = _get_stack_arguments(name, config)
    builder = PartBuilder(arguments, seed)

    def create_optional_part(part_config: PartConfig | None, key: str) -> Any:
        return builder.create_part(part_config, f"{name}.{key}") if part_config and settings[key] else None

    stack_builder = PartBuilder(arguments | {"n_layers": len(config.layers)}, seed)
    return Backbone(
        position=builder.create_part(settings["position"], f"{name}.position"),
        blocks=[_create_block(name, config, index, seed) for index in range(len(config.layers))],
        layer_inputs=create_optional_part(settings["layer_inputs"], "layer_inputs"),
        embedding_norm=create_optional_part(settings["norm"], "embedding_norm"),
        drop_rate=settings["drop_rate"],
        stack=stack_builder.create_part(settings["stack"], f"{name}.stack"),
        final_norm=create_optional_part(settings["norm"], "final_norm"),
    )


def _create_block(stack_name: str, config: StackConfig, index: int, seed: int) -> Block:
    layer_config = config.layers[index]
    arguments = layer_config | {
        "causal": stack_name == "decoder",
        "n_layers": config.original_layer_count,
        "layer": config.layer_indices[index],
    }
    builder = PartBuilder(arguments, seed)
    prefix = f"{stack_name}.{index}"
    block = builder.create_part(layer_config["block"], f"{prefix}.block", prefix)
    if layer_config["position"] != config.settings["position"]:
        block.layer_position = builder.create_part(layer_config["position"], f"{prefix}.position")
    return block
