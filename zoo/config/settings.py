"""Flattens variant tables into single entries, each of which records its source and the layers that it applies to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from zoo.config.keys import KEYS, OPTION_TABLES, STACKS
from zoo.config.layer_selection import LayerSelection, parse_layer_selection
from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.registry.catalog import ConfigSource
from zoo.registry.kinds import Scope
from zoo.registry.part_config import to_part_table
from zoo.registry.registry import Registry

SCOPE_SPECIFICITY: dict[Scope, int] = {"model": 0, "stack": 1, "layer": 2}
MAX_KEY_DEPTH = 16


@dataclass(frozen=True)
class ConfigEntry:
    """One key and its value in one source."""

    source: ConfigSource
    source_index: int  # a later source overrides an earlier one
    path: str = ""  # inside the source, such as "layers.0-3.attention"
    key: str = ""
    value: Any = None
    stack: str | None = None  # None if it applies to every stack
    layers: LayerSelection | None = None  # None if it applies to every layer

    @property
    def location(self) -> str:
        """The file and the dotted key, for error messages."""
        return self.source.prefix + self.path

    @property
    def scope(self) -> Scope:
        """The kind of table that contains it."""
        if self.layers is not None:
            return "layer"
        return "stack" if self.stack else "model"

    @property
    def specificity(self) -> int:
        """A more specific entry overrides a less specific one, whatever their sources."""
        return SCOPE_SPECIFICITY[self.scope]

    def create_child(self, key: str, value: Any) -> ConfigEntry:
        """Return the entry for `key` inside this table."""
        return replace(self, path=f"{self.path}.{key}" if self.path else key, key=key, value=value)


def expand_dotted_keys(overrides: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return `overrides` as nested tables: {"norm": "rmsnorm", "norm.eps": 1e-6} becomes one table for the norm."""
    if depth > MAX_KEY_DEPTH:
        raise ZooError(f"a key may have at most {MAX_KEY_DEPTH} dots.")
    table: dict[str, Any] = {}
    for dotted_key, value in overrides.items():
        key, _, remainder = dotted_key.partition(".")
        key = key.strip("\"' ")
        nested_value = expand_dotted_keys({remainder: value}, depth + 1) if remainder else value
        table[key] = _merge_values(table.get(key), nested_value)
    return table


def flatten_sources(sources: list[ConfigSource], registry: Registry) -> list[ConfigEntry]:
    """Return every entry of every source. Raises `ZooError` for an unknown key or a value of the wrong type."""
    scopes = collect_key_scopes(registry)
    entries: list[ConfigEntry] = []
    for source_index, source in enumerate(sources):
        entries += _flatten_table(ConfigEntry(source, source_index, value=source.table), scopes, registry)
    return entries


def collect_key_scopes(registry: Registry) -> dict[str, Scope]:
    """Return the narrowest scope of every key that a variant may set."""
    scopes: dict[str, Scope] = {name: key.scope for name, key in KEYS.items()}
    scopes |= {kind.name: kind.scope for kind in registry.kinds.values() if kind.scope}
    for name in (*STACKS, *OPTION_TABLES):
        scopes[name] = "model"
    scopes["layers"] = "stack"
    return scopes


def find_last_entry(entries: list[ConfigEntry], key: str) -> ConfigEntry | None:
    """Return the entry for `key` that overrides all others, or None."""
    return next((entry for entry in reversed(entries) if entry.key == key), None)


def _merge_values(old: Any, new: Any) -> Any:
    if old is None or not (isinstance(old, Mapping) or isinstance(new, Mapping)):
        return new
    old_table = to_part_table(old)
    return old_table | {key: _merge_values(old_table.get(key), value) for key, value in to_part_table(new).items()}


def _flatten_table(table: ConfigEntry, scopes: dict[str, Scope], registry: Registry) -> Iterator[ConfigEntry]:
    for key, value in _require_table(table).items():
        entry = table.create_child(str(key), value)
        if key not in scopes:
            hints = suggest_names(key, scopes) + registry.describe_unavailable_plugins()
            raise ZooError(f"{entry.location}: unknown key. {hints}")
        if SCOPE_SPECIFICITY[scopes[key]] < table.specificity:
            raise ZooError(
                f"{entry.location}: a {table.scope} cannot set {key}, which holds for a whole {scopes[key]}."
            )

        if key in STACKS:
            yield entry  # Even an empty table creates its stack.
            yield from _flatten_table(replace(entry, stack=key), scopes, registry)
        elif key == "layers":
            for selection_text, layer_table in _require_table(entry).items():
                layer_entry = entry.create_child(str(selection_text), layer_table)
                with add_error_context(layer_entry.location):
                    selection = parse_layer_selection(layer_entry.key)
                yield from _flatten_table(replace(layer_entry, layers=selection), scopes, registry)
        elif key in OPTION_TABLES:
            yield replace(entry, value=_require_table(entry))
        else:
            with add_error_context(entry.location):
                validated_value = _validate_value(key, value, registry)
            yield replace(entry, value=validated_value)


def _validate_value(key: str, value: Any, registry: Registry) -> Any:
    if key in KEYS:
        return KEYS[key].option.validate_value(value)
    if value is False and registry.kinds[key].is_optional:
        return {"type": False}
    return to_part_table(value)


def _require_table(entry: ConfigEntry) -> dict[str, Any]:
    if not isinstance(entry.value, Mapping):
        raise ZooError(f"{entry.location}: must be a table, got {entry.value!r}.")
    return dict(entry.value)
