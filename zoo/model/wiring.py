"""Rejects combinations of parts that would ignore an input or fail in the first forward pass."""

from zoo.config.variant import LayerConfig, StackConfig
from zoo.errors import ZooError
from zoo.interfaces.modules import Position
from zoo.model.addresses import get_part_metadata
from zoo.model.backbone import Backbone
from zoo.model.transformer import Transformer
from zoo.registry.part_config import PartConfig


def validate_wiring(model: Transformer) -> None:
    """Raise `ZooError` if the parts of `model` do not fit together."""
    _validate_cross_attention(model)
    for name, config in model.variant.stacks.items():
        _validate_stack_position(name, config)
        for index, layer_config in enumerate(config.layers):
            if layer_config["position"] != config.settings["position"]:
                _validate_layer_position(f"{name} layer {index}", layer_config, config.settings["position"])
        _validate_kv_layers(getattr(model, name))


def _validate_cross_attention(model: Transformer) -> None:
    readers = [address for address, part in model.get_parts().items() if getattr(part, "reads_encoder", False)]
    for address in readers:
        if model.encoder is None or address.startswith("encoder"):
            raise ZooError(f"{address} is cross-attention, which requires a decoder layer and an encoder.")
    if model.encoder is not None and not readers:
        block_name = model.variant["block"].name
        raise ZooError(f'nothing reads the encoder: the decoder\'s block "{block_name}" has no cross-attention.')


def _validate_stack_position(name: str, config: StackConfig) -> None:
    position = config.settings["position"]
    layers = [layer for layer in config.layers if layer["position"] == position]
    methods = _get_overridden_methods(position)
    if "bias" in methods and any(layer["n_heads"] != config.settings["n_heads"] for layer in layers):
        raise ZooError(f'position "{position.name}" has a bias for each head, so n_heads must not vary.')
    if layers and not any(_can_apply_position(layer) for layer in layers):
        attention_name = layers[0]["attention"].name
        raise ZooError(f'the {name}\'s attention "{attention_name}" cannot apply the position "{position.name}".')


def _validate_layer_position(location: str, layer_config: LayerConfig, stack_position: PartConfig) -> None:
    position = layer_config["position"]
    if "embed" in _get_overridden_methods(position):
        raise ZooError(
            f'{location}: position "{position.name}" changes the stack\'s input, so a layer cannot set it. '
            "A layer takes only a rotary or bias position."
        )
    if "embed" in _get_overridden_methods(stack_position) and not _get_overridden_methods(position):
        raise ZooError(
            f'{location}: position "{position.name}" cannot disable the stack\'s position "{stack_position.name}", '
            "which is added to the input of all layers."
        )


def _validate_kv_layers(backbone: Backbone) -> None:
    """Check each part that has its `kv_layer` as an attribute. `ctx.attend` checks all others when they run."""
    layer_indices = {metadata.layer_index for block in backbone.blocks if (metadata := get_part_metadata(block))}
    earlier_windows: dict[int, int | None] = {}
    for module in backbone.blocks.modules():
        metadata = get_part_metadata(module)
        if metadata is None or not hasattr(module, "kv_layer"):
            continue
        kv_layer = module.kv_layer
        window = getattr(module, "window", None)
        if not isinstance(kv_layer, int):
            earlier_windows[metadata.layer_index] = window
            continue
        if kv_layer not in layer_indices:
            raise ZooError(
                f"{metadata.address} reads kv_layer={kv_layer}, which is not among the layers {sorted(layer_indices)}."
            )
        source_window = earlier_windows.get(kv_layer)
        if source_window is not None and hasattr(module, "window") and (window is None or window > source_window):
            raise ZooError(
                f"{metadata.address} has window={window} and reads kv_layer={kv_layer}, which keeps only "
                f"window={source_window}. The source's window must be at least as long as the reader's."
            )


def _get_overridden_methods(position: PartConfig) -> set[str]:
    return {name for name in ("embed", "rotate", "bias") if getattr(position.cls, name) is not getattr(Position, name)}


def _can_apply_position(layer_config: LayerConfig) -> bool:
    required_methods = _get_overridden_methods(layer_config["position"]) - {"embed"}
    return required_methods <= set(layer_config["attention"].cls.applies)
