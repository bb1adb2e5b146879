"""A validated variant: everything that is needed to assemble a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from zoo.config.layer_selection import format_index_ranges
from zoo.registry.part_config import PartConfig
from zoo.registry.signature import NULL

type LayerConfig = dict[str, Any]  # sizes by name, and a PartConfig for each kind (None if an optional one is absent)


@dataclass(frozen=True)
class StackConfig:
    """The configuration of an encoder or a decoder."""

    settings: LayerConfig  # of the stack as a whole
    layers: list[LayerConfig]
    source_layer_indices: list[int]  # for each layer, the checkpoint's layer that supplies its weights
    layer_indices: list[int]  # for each layer, its index before any `keep_layers`
    original_layer_count: int  # `n_layers` before any `keep_layers`


@dataclass(frozen=True)
class Variant:
    """A model's resolved configuration. `variant["emb_dim"]` gives a size or a part of the decoder."""

    name: str = field(compare=False)
    """The variant's name, or the path or hub id that it was loaded from."""

    stacks: dict[str, StackConfig]
    """The "encoder", if there is one, and the "decoder"."""

    description: str = field(default="", compare=False)
    """One line for `zoo list`."""

    weights: str | None = None
    """The path or hub id of the pretrained weights."""

    generation: dict[str, Any] = field(default_factory=dict)
    """The default generation options."""

    training: dict[str, Any] = field(default_factory=dict)
    """The default training options."""

    chat_template: str | None = None
    """A Jinja template that replaces the tokenizer's."""

    origins: dict[str, str] = field(default_factory=dict, compare=False)
    """The source that set each dotted key, such as "norm.eps"."""

    def __getitem__(self, key: str) -> Any:
        return self.stacks["decoder"].settings[key]

    def iterate_part_configs(self) -> Iterator[PartConfig]:
        """Yield the config of every part in every stack and layer, including parts that are options of others."""
        for stack in self.stacks.values():
            for config in (stack.settings, *stack.layers):
                for value in config.values():
                    if isinstance(value, PartConfig):
                        yield from value.list_nested_configs()

    def to_table(self, *, derived: bool = True) -> dict[str, Any]:
        """Return the variant as a registry file would state it. Stack and layer tables hold only their differences.

        With `derived=False`, values that follow from other keys are omitted, so that they follow an override.
        """
        shared_settings = next(iter(self.stacks.values())).settings
        table = _compute_overrides({}, shared_settings, derived)
        for name, stack in self.stacks.items():
            stack_table = _compute_overrides(shared_settings, stack.settings, derived)
            if stack.layer_indices != list(range(stack.original_layer_count)):
                stack_table["layer_indices"] = stack.layer_indices
                stack_table["original_n_layers"] = stack.original_layer_count
            if layer_tables := _create_layer_tables(stack, derived):
                stack_table["layers"] = layer_tables
            table |= {name: stack_table} if len(self.stacks) > 1 else stack_table
        for key in ("description", "chat_template", "generation", "training"):
            if value := getattr(self, key):
                table[key] = value
        return table

    def to_flat_table(self) -> dict[str, Any]:
        """Return `to_table()` with dotted keys, as `--set` takes them."""
        return dict(flatten_table(self.to_table()))

    def get_origin(self, key: str) -> str:
        """Return the label of the source that set a key of `to_flat_table()`."""
        key = re.sub(r"(\w+\.)?layers\.[^.]+", "layers", key)
        while key not in self.origins and key.count(".") > 1:  # An option's value may be a table.
            key = key.rpartition(".")[0]
        return self.origins.get(key, "default")

    def compute_diff(self, other: Variant) -> dict[str, tuple[Any, Any]]:
        """Return the dotted keys in which two variants differ, with both values. A missing key has the value None."""
        table = self.to_flat_table()
        other_table = other.to_flat_table()
        top_level_keys = [key.partition(".")[0] for key in table | other_table]
        keys = sorted(table | other_table, key=lambda key: top_level_keys.index(key.partition(".")[0]))
        return {
            key: (table.get(key), other_table.get(key))
            for key in keys
            if key != "description" and table.get(key) != other_table.get(key)
        }


def compute_derived_values(config: LayerConfig) -> LayerConfig:
    """Return the defaults of the keys that follow from other keys."""
    head_dim, remainder = divmod(config["emb_dim"], config["n_heads"])
    return {
        "head_dim": None if remainder else head_dim,
        "qkv_bias": config["bias"],
        "final_norm": config["block"].cls.final_norm,
    }


def flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values of a nested table. A part's type appears under the part's own key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_table(value, f"{prefix}{key}.")
        elif key == "type":
            yield prefix.removesuffix("."), value
        else:
            yield f"{prefix}{key}", value


def _compute_overrides(outer: LayerConfig, inner: LayerConfig, include_derived: bool) -> dict[str, Any]:
    """Return the table that turns the config `outer` into `inner`."""
    inner_derived = compute_derived_values(inner)
    outer_derived = compute_derived_values(outer) if outer else {}
    table: dict[str, Any] = {}
    for key, value in inner.items():
        outer_value = outer.get(key)
        if key in inner_derived:
            implied_value = inner_derived[key] if outer_value == outer_derived.get(key) else outer_value
            if value != implied_value or (include_derived and value != outer_value):
                table[key] = value
        elif value == outer_value:
            continue
        elif isinstance(value, PartConfig):
            table[key] = _compute_part_overrides(outer_value, value)
        else:
            table[key] = False if value is None else value  # False removes an optional part.
    return table


def _compute_part_overrides(outer: PartConfig | None, inner: PartConfig) -> dict[str, Any]:
    inner_table = inner.to_table()
    if outer is None or outer.name != inner.name:
        return inner_table
    outer_table = outer.to_table()
    changed_keys = [key for key in outer_table | inner_table if outer_table.get(key) != inner_table.get(key)]
    return {key: inner_table.get(key, NULL) for key in changed_keys}


def _create_layer_tables(stack: StackConfig, include_derived: bool) -> dict[str, Any]:
    """Return the `layers` table. Layers with equal overrides share one entry, under a key such as "0-3,6"."""
    layer_overrides = [_compute_overrides(stack.settings, layer, include_derived) for layer in stack.layers]
    for overrides in layer_overrides:
        overrides.pop("final_norm", None)  # It belongs to the stack, whatever a layer's block declares.
    tables = {}
    for first_index, overrides in enumerate(layer_overrides):
        if overrides and layer_overrides.index(overrides) == first_index:
            indices = [index for index, other in enumerate(layer_overrides) if other == overrides]
            tables[format_index_ranges(indices)] = overrides
    return tables
