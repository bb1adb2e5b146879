"""Compares two variants key by key, and describes values that vary between layers."""

from typing import Any, NamedTuple

from zoo.config.layer_selection import format_index_ranges
from zoo.config.variant import LayerConfig, Variant, flatten_table
from zoo.registry.part_config import PartConfig

MIN_SLICE_LENGTH = 3  # Fewer layers are clearer as a list.


class LayerValue(NamedTuple):
    """A key's value in some layers."""

    value: Any
    layers: str | None  # such as "layers 3::4"; None if every layer has this value


def compare_variants(first: Variant, second: Variant) -> dict[str, tuple[list[LayerValue], list[LayerValue]]]:
    """Return both variants' values for each dotted key in which they differ. A key that one lacks has no values.

    Unlike `Variant.compute_diff`, this has one entry for a key however many layer tables set it.
    """
    has_encoder = len(first.stacks) > 1 or len(second.stacks) > 1
    first_values = _summarize_variant(first, has_encoder)
    second_values = _summarize_variant(second, has_encoder)
    all_keys = list(first_values | second_values)
    groups = [_get_key_group(key) for key in all_keys]
    all_keys.sort(key=lambda key: groups.index(_get_key_group(key)))
    pairs = {key: (first_values.get(key, []), second_values.get(key, [])) for key in all_keys}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _summarize_variant(variant: Variant, prefix_stacks: bool) -> dict[str, list[LayerValue]]:
    summary: dict[str, list[LayerValue]] = {}
    for name, stack in variant.stacks.items():
        layer_tables = [_flatten_config(layer) for layer in stack.layers]
        if stack.layer_indices != list(range(stack.original_layer_count)):
            layer_tables = [table | {"layer_indices": stack.layer_indices} for table in layer_tables]
        for key in dict.fromkeys(key for table in layer_tables for key in table):
            summary[f"{name}.{key}" if prefix_stacks else key] = _summarize_key(key, layer_tables)
    options = {"generation": variant.generation, "training": variant.training}
    if variant.chat_template:
        summary["chat_template"] = [LayerValue(variant.chat_template, None)]
    return summary | {key: [LayerValue(value, None)] for key, value in flatten_table(options)}


def _flatten_config(config: LayerConfig) -> dict[str, Any]:
    table = {key: value.to_table() if isinstance(value, PartConfig) else value for key, value in config.items()}
    return {key: value for key, value in flatten_table(table) if value is not None}


def _summarize_key(key: str, layer_tables: list[dict[str, Any]]) -> list[LayerValue]:
    """Return the distinct values of `key`, with the most frequent first."""
    indices_by_value: dict[str, list[int]] = {}
    for index, table in enumerate(layer_tables):
        if key in table:
            indices_by_value.setdefault(repr(table[key]), []).append(index)
    groups = sorted(indices_by_value.values(), key=len, reverse=True)
    return [LayerValue(layer_tables[indices[0]][key], _format_layers(indices, len(layer_tables))) for indices in groups]


def _format_layers(indices: list[int], layer_count: int) -> str | None:
    if len(indices) == layer_count:
        return None
    if layer_slice := _format_as_slice(indices, layer_count):
        return f"layers {layer_slice}"
    if complement := _format_as_slice(sorted(set(range(layer_count)) - set(indices)), layer_count):
        return f"all but {complement}"
    return f"{'layers' if len(indices) > 1 else 'layer'} {format_index_ranges(indices)}"


def _format_as_slice(indices: list[int], layer_count: int) -> str | None:
    if len(indices) < MIN_SLICE_LENGTH:
        return None
    step = indices[1] - indices[0]
    is_periodic = step > 1 and indices == list(range(indices[0], layer_count, step))
    return f"{indices[0]}::{step}" if is_periodic else None


def _get_key_group(key: str) -> str:
    """Return the key of the part that an option belongs to, so that options are listed under their part."""
    components = key.split(".")
    return ".".join(components[: 2 if components[0] in ("encoder", "decoder") else 1])
