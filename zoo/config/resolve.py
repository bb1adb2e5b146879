"""Merges sources into a variant. A layer table overrides a stack table, and a later source an earlier one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.config.keys import INJECTED_KEYS, OPTION_TABLES, STACKS
from zoo.config.layer_numbering import LayerNumbering
from zoo.config.locations import is_hub_id, resolve_location
from zoo.config.settings import ConfigEntry, find_last_entry, flatten_sources
from zoo.config.variant import LayerConfig, StackConfig, Variant, compute_derived_values
from zoo.errors import ZooError, add_error_context
from zoo.registry.catalog import ConfigSource
from zoo.registry.kinds import CORE_KINDS
from zoo.registry.part_config import (
    PartConfig,
    complete_part_config,
    find_part,
    get_part_label,
    set_option,
    to_part_table,
)
from zoo.registry.registry import Registry
from zoo.registry.signature import REQUIRED

type OptionValues = dict[str, tuple[Any, ConfigEntry]]  # each option's value, and the entry that set it


def resolve_variant(
    name: str, sources: list[ConfigSource], registry: Registry, classes: Mapping[str, type] = {}
) -> Variant:
    """Return the validated variant that `sources` describe, on top of the registry's default parts.

    `classes` maps the labels under which classes passed from Python were saved back to those classes.
    """
    default_parts = {
        kind: part
        for kind, part in registry.catalog.defaults.items()
        if kind in registry.kinds and registry.kinds[kind].scope
    }
    entries = flatten_sources([ConfigSource(default_parts, "default", "defaults."), *sources], registry)
    weights, checkpoint_location = resolve_checkpoint_location(entries)
    resolver = VariantResolver(name, entries, registry, classes, checkpoint_location)
    stack_names = STACKS if find_last_entry(entries, "encoder") else ["decoder"]
    stacks = {stack_name: resolver.resolve_stack(stack_name) for stack_name in stack_names}

    fields: dict[str, Any] = {key: resolver.merge_option_table(key) for key in OPTION_TABLES}
    fields |= {entry.key: entry.value for entry in entries if entry.key in ("description", "chat_template")}
    return Variant(name, stacks, weights=weights, origins=resolver.origins, **fields)


def resolve_checkpoint_location(entries: list[ConfigEntry]) -> tuple[str | None, str | None]:
    """Return the location of the weights, and the last checkpoint that any entry named.

    They differ after `weights = false`, which keeps the checkpoint's config and tokenizer.
    """
    weights = None
    checkpoint_location = None
    for entry in sorted(entries, key=lambda entry: (entry.source_index, entry.key == "revision")):
        if entry.key == "weights":
            if entry.value in (True, ""):
                raise ZooError(f"{entry.location}: must be a hub id, a path, or false.")
            weights = resolve_location(entry.value, entry.source.base) if entry.value else None
        elif entry.key == "revision":
            if not weights or not is_hub_id(weights):
                raise ZooError(f"{entry.location}: only weights from the hub have revisions.")
            weights = f"{weights.partition('@')[0]}@{entry.value}"
        checkpoint_location = weights or checkpoint_location
    return weights, checkpoint_location


@dataclass
class VariantResolver:
    """Resolves the entries of one variant, and records the origin of each value."""

    variant_name: str
    entries: list[ConfigEntry]
    registry: Registry
    classes: Mapping[str, type]
    checkpoint_location: str | None
    origins: dict[str, str] = field(default_factory=dict)

    def resolve_stack(self, stack_name: str) -> StackConfig:
        """Return the configuration of the encoder or the decoder."""
        entries = [entry for entry in self.entries if entry.stack in (None, stack_name)]
        entries.sort(key=lambda entry: entry.specificity)
        stack_entries = [entry for entry in entries if entry.layers is None]
        settings = self._merge_entries(stack_entries)
        numbering = LayerNumbering(stack_entries, settings["n_layers"])
        settings["n_layers"] = len(numbering.source_indices)
        stack_values = {key: settings[key] for key in ("n_layers", "final_norm")}

        selections = [(entry, numbering.list_selected_layers(entry)) for entry in entries if entry.layers is not None]
        layers = []
        for index in range(settings["n_layers"]):
            layer_entries = [entry for entry, selected_indices in selections if index in selected_indices]
            if layer_entries:
                layers.append(self._merge_entries(stack_entries + layer_entries) | stack_values)
            else:
                layers.append(settings)
        return StackConfig(
            settings, layers, numbering.source_indices, numbering.original_indices, numbering.original_count
        )

    def merge_option_table(self, key: str) -> dict[str, Any]:
        """Return the merged `generation` or `training` table. A value of None removes an inherited option."""
        table: dict[str, Any] = {}
        for entry in self.entries:
            if entry.key == key:
                table |= entry.value
                self.origins |= {f"{key}.{option}": entry.source.label for option in entry.value}
        return {option: value for option, value in table.items() if value is not None}

    def _merge_entries(self, entries: list[ConfigEntry]) -> LayerConfig:
        config = self._resolve_injected_keys(entries) | self._resolve_parts(entries)
        config |= {key: value for key, value in compute_derived_values(config).items() if config[key] is None}
        if config["head_dim"] is None:
            size_entries = [entry for entry in entries if entry.key in ("emb_dim", "n_heads")]
            latest_entry = max(size_entries, key=lambda entry: entry.source_index)
            raise ZooError(
                f"{latest_entry.location}: emb_dim {config['emb_dim']} is not divisible by n_heads "
                f"{config['n_heads']}. Change one of them, or set head_dim."
            )
        return config

    def _resolve_injected_keys(self, entries: list[ConfigEntry]) -> LayerConfig:
        values: LayerConfig = {}
        for name, key in INJECTED_KEYS.items():
            if entry := find_last_entry(entries, name):
                values[name] = entry.value
                self._record_origin(entry, name)
            elif key.option.default is REQUIRED:
                raise ZooError(f"{self.entries[-1].source.prefix}{name}: missing. Set it, or extend a variant.")
            else:
                values[name] = key.option.default
        return values

    def _resolve_parts(self, entries: list[ConfigEntry]) -> dict[str, PartConfig | None]:
        """Resolve the core's kinds, and each plugin's kind that a source names or that a chosen part injects."""
        variant_kinds = {name for name, kind in self.registry.kinds.items() if kind.scope}
        pending_kinds = [kind.name for kind in CORE_KINDS if kind.scope]
        pending_kinds += [entry.key for entry in entries if entry.source_index > 0 and entry.key in variant_kinds]
        parts: dict[str, PartConfig | None] = {}
        while pending_kinds:
            kind = pending_kinds.pop(0)
            if kind in parts:
                continue
            part = self._resolve_part(kind, [entry for entry in entries if entry.key == kind])
            parts[kind] = part
            for nested_part in part.list_nested_configs() if part else []:
                pending_kinds += [name for name in nested_part.signature.injected_parameters if name in variant_kinds]
        return parts

    def _resolve_part(self, kind: str, entries: list[ConfigEntry]) -> PartConfig | None:
        """Return the part that `entries` choose, or None if an optional kind is absent."""
        type_entry = _find_type_entry(entries)
        if self.registry.kinds[kind].is_optional:
            is_disabled = type_entry is not None and type_entry.value["type"] is False
            if not entries or (is_disabled and type_entry is entries[-1]):
                return None
        if type_entry is None or type_entry.value["type"] is False:
            location = entries[-1].location if entries else self.variant_name
            hint = self.registry.describe_unavailable_plugins()
            raise ZooError(f"{location}: no {kind} is named, and it has no default.{hint}")

        with add_error_context(type_entry.location):
            part = self._find_part(kind, type_entry.value["type"])
        self._record_origin(type_entry, kind)
        option_values = _collect_option_values(part, entries)
        for name, (value, entry) in option_values.items():
            set_option(self.registry, part, name, self._substitute_class(value), f"{entry.location}.{name}")
            self._record_origin(entry, f"{kind}.{name}")
        self._resolve_location_options(part, option_values, type_entry)
        with add_error_context(type_entry.location):
            return complete_part_config(self.registry, part)

    def _find_part(self, kind: str, part_type: Any) -> PartConfig:
        if isinstance(part_type, str):
            if part_type.startswith("<") and part_type not in self.classes:
                raise ZooError(f"the class {part_type} came from Python. Pass it again, as {kind}={part_type[1:-1]}.")
            part_type = self.classes.get(part_type, part_type)
        return find_part(self.registry, kind, part_type)

    def _resolve_location_options(self, part: PartConfig, option_values: OptionValues, type_entry: ConfigEntry) -> None:
        """Make the options that name files absolute. A default of "." means the checkpoint's own files."""
        for name, option in part.signature.options.items():
            location = part.options[name]
            if not (option.is_location and isinstance(location, str)):
                continue
            if name in option_values:
                _, entry = option_values[name]
                part.options[name] = resolve_location(location, entry.source.base)
            elif location != ".":
                part.options[name] = resolve_location(location, None)
            elif self.checkpoint_location:
                part.options[name] = self.checkpoint_location
            else:
                raise ZooError(f'{type_entry.location}: set "{name}" to the hub id or directory that has its files.')

    def _substitute_class(self, value: Any) -> Any:
        """Replace the label of a class from Python, in an option that is itself a part, with that class."""
        if isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"] in self.classes:
            return value | {"type": self.classes[value["type"]]}
        return value

    def _record_origin(self, entry: ConfigEntry, key: str) -> None:
        prefix = "layers" if entry.layers is not None else entry.stack
        self.origins[f"{prefix}.{key}" if prefix else key] = entry.source.label


def _find_type_entry(entries: list[ConfigEntry]) -> ConfigEntry | None:
    """Return the last entry that names a part's type."""
    return next((entry for entry in reversed(entries) if "type" in entry.value), None)


def _collect_option_values(part: PartConfig, entries: list[ConfigEntry]) -> OptionValues:
    """Merge the options for `part`. An option belongs to the type that was in effect where it was written."""
    option_values: OptionValues = {}
    for index, entry in enumerate(entries):
        visible_entries = [other for other in entries[: index + 1] if other.source_index <= entry.source_index]
        type_entry = _find_type_entry(visible_entries)
        if type_entry and get_part_label(type_entry.value["type"]) != part.name:
            if type_entry is entry:
                option_values = {}
            continue
        for name, value in entry.value.items():
            if name != "type":
                option_values[name] = (_merge_nested_part(part, name, option_values, value), entry)
    return option_values


def _merge_nested_part(part: PartConfig, name: str, option_values: OptionValues, value: Any) -> Any:
    """Return the new value of an option. One that is itself a part keeps its options until another type is named."""
    option = part.signature.options.get(name)
    if not option or not option.part_base or not isinstance(value, Mapping):
        return value
    previous_value = option_values[name][0] if name in option_values else option.default
    previous_table = {} if previous_value in (None, REQUIRED) else to_part_table(previous_value)
    if "type" in value and value["type"] != previous_table.get("type"):
        return dict(value)
    return previous_table | dict(value)
