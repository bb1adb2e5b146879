"""Resolves a model's name and overrides to a validated variant and its checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo.checkpoint.reader import Checkpoint, open_checkpoint
from zoo.config.generation_options import check_defaults
from zoo.config.locations import is_hub_id, resolve_location
from zoo.config.resolve import resolve_checkpoint_location, resolve_variant
from zoo.config.settings import expand_dotted_keys, flatten_sources
from zoo.config.training_options import parse_training_config
from zoo.config.variant import Variant
from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.registry.catalog import ConfigSource
from zoo.registry.part_config import get_part_label
from zoo.registry.registry import PluginSource, Registry

RegistrySource = Registry | str | Path | None

SIZE_KEYS = frozenset({"emb_dim", "n_heads", "n_layers"})  # A variant that sets these needs no config from the hub.


def resolve_registry(registry: RegistrySource, plugins: Iterable[PluginSource] = ()) -> Registry:
    """Return `registry` if it is a `Registry`, and otherwise a new one with that file and `plugins`."""
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    if not isinstance(registry, Registry):
        return Registry([registry] if registry else [], plugins)
    if plugins:
        raise ZooError("plugins cannot be added to an existing Registry. Pass them to zoo.Registry(plugins=[...]).")
    return registry


class ModelResolver:
    """Merges a checkpoint's config under the tables that name that checkpoint, and fetches it only when needed.

    Attributes:
        sources: The variant's lineage, followed by the overrides.
        weights: The location of the weights, if the model has any.
        checkpoint_location: The location of the config and the tokenizer, which `weights = false` keeps.
    """

    def __init__(self, model: str | Path | None, overrides: Mapping[str, Any], registry: Registry) -> None:
        self.name = str(model or "custom")
        self.registry = registry
        self.sources = [*self._find_sources(model), ConfigSource(expand_dotted_keys(overrides), "override")]
        self.weights, self.checkpoint_location = resolve_checkpoint_location(flatten_sources(self.sources, registry))
        self._classes = {get_part_label(part_class): part_class for part_class in _iterate_classes(overrides)}
        # The sources that describe earlier weights have lower precedence than the checkpoint that replaces those.
        weights_indices = [index for index, source in enumerate(self.sources) if source.table.get("weights")]
        self._checkpoint_index = weights_indices[-2] + 1 if len(weights_indices) > 1 else 0

    def resolve_declared_variant(self) -> Variant:
        """Return the variant. The hub's config is not downloaded if the variant sets its own sizes."""
        if self.checkpoint_location is not None:
            entries = flatten_sources(self.sources[self._checkpoint_index : -1], self.registry)
            declares_sizes = {entry.key for entry in entries} >= SIZE_KEYS
            if not (declares_sizes and is_hub_id(self.checkpoint_location)):
                return self.resolve_with_checkpoint()
        return self._resolve_sources(self.sources)

    def resolve_with_checkpoint(self) -> Variant:
        """Return the variant, with the checkpoint's config for every key that it does not set."""
        sources = list(self.sources)
        checkpoint_table = self.checkpoint_variant.to_table(derived=False)
        sources.insert(self._checkpoint_index, self._create_checkpoint_source(checkpoint_table))
        return self._resolve_sources(sources)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The opened checkpoint."""
        assert self.checkpoint_location is not None
        return open_checkpoint(self.checkpoint_location, self.registry)

    @cached_property
    def checkpoint_variant(self) -> Variant:
        """The checkpoint's own variant, with no overrides."""
        source = self._create_checkpoint_source(self.checkpoint.table)
        try:
            return resolve_variant(self.name, [source], self.registry, self._classes)
        except ZooError as error:
            missing_plugins = self.checkpoint.list_missing_plugins(self.registry)
            if not missing_plugins:
                raise
            raise ZooError(
                f"{self.name} needs the plugins {', '.join(missing_plugins)}. "
                f"Install each, or pass a file with --plugin. ({error})"
            ) from None

    def _create_checkpoint_source(self, table: dict[str, Any]) -> ConfigSource:
        files = self.checkpoint.files
        return ConfigSource(table, f"checkpoint ({files})", f"{files}: ", files.location)

    def _resolve_sources(self, sources: list[ConfigSource]) -> Variant:
        """Return the variant of `sources`, with its generation and training options validated."""
        variant = resolve_variant(self.name, sources, self.registry, self._classes)
        with add_error_context(_get_table_location(sources, "generation")):
            check_defaults(variant.generation, self.registry)
        if variant.training:
            with add_error_context(_get_table_location(sources, "training")):
                parse_training_config(self.registry, variant.training)
        return variant

    def _find_sources(self, model: str | Path | None) -> list[ConfigSource]:
        """Return the tables behind a variant's name, a local path or a hub id."""
        if model is None:
            return []
        name = self.name
        catalog = self.registry.catalog
        path = Path(name).expanduser()
        is_string = isinstance(model, str)
        if is_string and name in catalog:
            if path.is_dir():
                raise ZooError(f'"{name}" is both a variant and a directory. Write ./{name} for the directory.')
            return catalog.get_lineage(name)
        if path.exists() or (is_string and "/" in name and is_hub_id(name)):
            return [ConfigSource({"weights": resolve_location(name, None)}, name)]
        if not is_string or "/" in name:
            raise ZooError(f"there is no file or directory {name}.")
        raise ZooError(
            f'no variant, file or directory is called "{name}". {suggest_names(name, catalog.get_latest_sources())} '
            f"A hub id has the form owner/name.{self.registry.describe_unavailable_plugins()}"
        )


def _get_table_location(sources: list[ConfigSource], key: str) -> str:
    """Return where the table `key` was last set, for error messages."""
    return next((source.prefix for source in reversed(sources) if key in source.table), "") + key


def _iterate_classes(value: Any) -> Iterator[type]:
    if isinstance(value, type):
        yield value
    elif isinstance(value, Mapping):
        for nested_value in value.values():
            yield from _iterate_classes(nested_value)
