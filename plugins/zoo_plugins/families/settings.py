"""Conversions between a config's values and a variant's dotted keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import zoo

Table = dict[str, Any]

NULL = "null"  # Resets an option to None, in a layer that would otherwise inherit it.
HEADS = {True: "tied", False: "linear"}
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Key:
    """Copies a config value to `key`, which may be several dotted keys separated by spaces."""

    key: str

    def read_value(self, name: str, value: Any) -> Table:
        """Return the variant's keys for the config entry `name`."""
        return dict.fromkeys(self.key.split(), value)

    def write_value(self, model: zoo.Model, layer: int | None = None) -> Any:
        """Return the config value for `model`, or None if it has no such setting."""
        return get_setting(model, self.key.split()[0], layer)


class Nullable(Key):
    """A key for which null is a value of its own, so that export writes null instead of omitting it."""


@dataclass(frozen=True)
class OneOf(Key):
    """Translates a config value through `choices`. Of several values with one translation, export writes the first."""

    choices: Mapping[Any, Any]

    def read_value(self, name: str, value: Any) -> Table:
        if value not in list(self.choices):  # A list, because `value` may be unhashable.
            known = ", ".join(map(str, self.choices))
            raise zoo.ZooError(f'{name} is "{value}", which is not implemented. Known: {known}.')
        return super().read_value(name, self.choices[value])

    def write_value(self, model: zoo.Model, layer: int | None = None) -> Any:
        setting = super().write_value(model, layer)
        return next((value for value, translation in self.choices.items() if translation == setting), None)


@dataclass(frozen=True)
class Converted(Key):
    """Applies `to_variant` to a config value when loading, and its inverse `to_config` when exporting."""

    to_variant: Callable[[Any], Any]
    to_config: Callable[[Any], Any]

    def read_value(self, name: str, value: Any) -> Table:
        return super().read_value(name, self.to_variant(value))

    def write_value(self, model: zoo.Model, layer: int | None = None) -> Any:
        setting = super().write_value(model, layer)
        return None if setting is None else self.to_config(setting)


Keys = dict[str, tuple[str | Key, Any]]


class Rule:
    """A reusable conversion that involves several config keys, such as the rotary settings."""

    def get_defaults(self) -> Table:
        """Return the config keys that the rule reads, each with its value when a config omits it."""
        return {}

    def read_keys(self, config: Table) -> Table:
        """Return the variant's dotted keys for `config`, in which the defaults are already filled in."""
        raise NotImplementedError

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        """Return the config values for `model`, taken from `layer` if the rule belongs to a layer type."""
        raise NotImplementedError


@dataclass(frozen=True)
class KeyTable(Rule):
    """The rule for a `keys` table."""

    keys: Mapping[str, tuple[str | Key, Any]]

    def get_defaults(self) -> Table:
        return {name: default for name, (_, default) in self.keys.items()}

    def read_keys(self, config: Table) -> Table:
        table: Table = {}
        for name, key in self._get_targets().items():
            table |= key.read_value(name, config[name])
        return table

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        config = {}
        for name, key in self._get_targets().items():
            value = key.write_value(model, layer)
            if value is not None or isinstance(key, Nullable):
                config[name] = value
        return config

    def _get_targets(self) -> dict[str, Key]:
        return {name: Key(key) if isinstance(key, str) else key for name, (key, _) in self.keys.items()}


def get_setting(model: zoo.Model, key: str, layer: int | None = None) -> Any:
    """Return the value of a dotted key in a built model. For a part, that is its registered name.

    Args:
        key: A key such as "attention.window". It refers to the first stack unless it starts with a stack's name.
        layer: The layer's index. By default, the first layer in which the key has a value is used.

    Returns:
        The value, or None if the model's parts have no such option.
    """
    stacks = model.variant.stacks
    path = key.split(".")
    stack_name = path.pop(0) if path[0] in stacks else next(iter(stacks))
    layers = stacks[stack_name].layers
    for index in range(len(layers)) if layer is None else [layer]:
        value = layers[index].get(path[0])
        for option in path[1:]:
            value = get_part_options(model, value, getattr(model, stack_name).blocks[index]).get(option)
        if value is not None:
            return getattr(value, "name", value)
    return None


def list_layer_indices(model: zoo.Model) -> range:
    """Return the indices of the layers that `get_setting` reads by default."""
    return range(get_setting(model, "n_layers"))


def get_part_options(model: zoo.Model, part_config: Any, block: zoo.Block | None = None) -> Table:
    """Return the options of the part built from `part_config`, with computed defaults. `block` is searched first."""
    if part_config is None:
        return {}
    for module in chain(block.modules() if block else (), model.modules()):
        if isinstance(module, zoo.Part) and type(module) is part_config.cls and module.choice == part_config:
            return module.options
    return {}


def merge_configs(config: Table, update: Table) -> Table:
    """Return `config | update`, in which two dicts under one key are merged too."""
    merged = config | update
    for name in config.keys() & update.keys():
        if isinstance(config[name], dict) and isinstance(update[name], dict):
            merged[name] = config[name] | update[name]
    return merged


def remove_implied_keys(table: Table) -> Table:
    """Return `table` without the values that follow from other keys, so that they follow a user's overrides too."""
    drop_rate = table.get("drop_rate", 0.0)
    bias = table.get("bias", True)
    implied = {
        "attention.dropout": drop_rate,
        "decoder.block.cross_attention.dropout": drop_rate,
        "attention.n_kv_heads": table["n_heads"],
        "attention.out_bias": bias,
        "qkv_bias": bias,
        "feedforward.linear_bias": bias,
        "feedforward.hidden_dim": None if "feedforward" in table else 4 * table["emb_dim"],
        "head_dim": table["emb_dim"] / table["n_heads"],
    }
    implied |= {f"decoder.{key}": value for key, value in table.items()}
    return {key: value for key, value in table.items() if value not in (None, implied.get(key))}
