"""Settings that differ between layers, such as sliding-window and full attention."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import zoo
from zoo_plugins.families.settings import Key, KeyTable, Rule, Table, get_setting, list_layer_indices, merge_configs

FULL = "full_attention"
SLIDING = "sliding_attention"
MAX_LAYER_COUNT = 1024


@dataclass(frozen=True)
class LayerType:
    """A family's `keys`, `fixed` and `rules` for the layers of one type."""

    keys: Mapping[str, tuple[str | Key, object]] = field(default_factory=dict)
    fixed: Table = field(default_factory=dict)
    rules: Sequence[Rule] = ()

    def list_rules(self) -> list[Rule]:
        """Return the rules, including the one for `keys`."""
        return [KeyTable(self.keys), *self.rules]

    def score_layer(self, model: zoo.Model, layer: int) -> float:
        """Return how well a layer fits this type: the count of keys that it has, less the count that it lacks."""
        if any(get_setting(model, key, layer) != value for key, value in self.fixed.items()):
            return -math.inf
        present_count = sum(value is not None for value in KeyTable(self.keys).write_keys(model, layer).values())
        return len(self.fixed) + present_count - (len(self.keys) - present_count)


@dataclass(frozen=True)
class LayerTypes(Rule):
    """Gives each layer the settings of its type.

    Attributes:
        types: The types, by their name in the config.
        derive_type: Returns the type of a layer from the config and its index, if the config has no list.
        config_key: The config's list of type names, or None if the family always derives the types.
        write_types: Returns the config values for a list of type names. The default writes it under `config_key`.
        layer_count_key: The config key of the number of layers.
    """

    types: Mapping[str, LayerType]
    derive_type: Callable[[Table, int], str]
    config_key: str | None = "layer_types"
    write_types: Callable[[list[str]], Table] | None = None
    layer_count_key: str = "num_hidden_layers"

    def get_defaults(self) -> Table:
        defaults: Table = {self.config_key: None} if self.config_key else {}
        for layer_type in self.types.values():
            for rule in layer_type.list_rules():
                defaults |= rule.get_defaults()
        return defaults

    def list_types(self, config: Table) -> list[str]:
        """Return the type name of each layer, or raise `ZooError` if the config's list is invalid."""
        layer_count = get_layer_count(config, self.layer_count_key)
        names = config[self.config_key] if self.config_key else None
        if names is None:
            names = [self.derive_type(config, index) for index in range(layer_count)]
        if len(names) != layer_count:
            raise zoo.ZooError(
                f"{self.config_key} has {len(names)} entries, and {self.layer_count_key} is {layer_count}."
            )
        for name in names:
            if name not in self.types:
                raise zoo.ZooError(f'the layer type "{name}" is not implemented. Known: {", ".join(self.types)}.')
        return list(names)

    def read_keys(self, config: Table) -> Table:
        names = self.list_types(config)
        table: Table = {}
        for name in dict.fromkeys(names):
            settings = dict(self.types[name].fixed)
            for rule in self.types[name].list_rules():
                settings |= rule.read_keys(config)
            table |= select_layers((index for index, other in enumerate(names) if other == name), settings)
        return table

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        names = [self._detect_type(model, index) for index in list_layer_indices(model)]
        config = self.write_types(names) if self.write_types else {str(self.config_key): names}
        for name in dict.fromkeys(names):
            for rule in self.types[name].list_rules():
                config = merge_configs(config, rule.write_keys(model, names.index(name)))
        return config

    def _detect_type(self, model: zoo.Model, layer: int) -> str:
        return max(self.types, key=lambda name: self.types[name].score_layer(model, layer))


def create_window_types(
    is_sliding: Callable[[Table, int], bool],
    default_window: int | None,
    *,
    full: LayerType | None = None,
    sliding_rules: Sequence[Rule] = (),
) -> LayerTypes:
    """Return the usual two layer types. `is_sliding(config, index)` applies if a config has no `layer_types`."""
    sliding = LayerType({"sliding_window": ("attention.window", default_window)}, rules=sliding_rules)
    return LayerTypes(
        {FULL: full or LayerType(), SLIDING: sliding},
        lambda config, index: SLIDING if is_sliding(config, index) else FULL,
    )


def create_window_rope_rules(
    is_sliding: Callable[[Table, int], bool], default_window: int, *, full: Rule, sliding: Rule
) -> list[Rule]:
    """Return the rules for sliding-window and full layers that each have their own rotary settings.

    The stack's position is that of the full layers.
    """
    return [
        full,
        create_window_types(is_sliding, default_window, full=LayerType(rules=[full]), sliding_rules=[sliding]),
    ]


def select_layers(indices: Iterable[int], settings: Table) -> Table:
    """Return the dotted keys that apply `settings` to the layers at `indices`."""
    selection = ",".join(map(str, indices))
    return {f"layers.{selection}.{key}": value for key, value in settings.items()} if selection else {}


def get_layer_count(config: Table, key: str = "num_hidden_layers") -> int:
    """Return `config[key]`, or raise `ZooError` if it is too large to loop over."""
    if config[key] > MAX_LAYER_COUNT:
        raise zoo.ZooError(f"{key} is {config[key]}, and n_layers may be at most {MAX_LAYER_COUNT}.")
    return config[key]
