"""The variants that registry files define, before validation."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, suggest_names
from zoo.filesystem import read_toml
from zoo.registry.plugins import BUILTIN_PACKAGE

logger = logging.getLogger("zoo")
MAX_ANCESTORS = 64


@dataclass(frozen=True)
class ConfigSource:
    """One table of settings, and where it was defined."""

    table: dict[str, Any]
    label: str  # What `zoo show` prints as the origin of its keys.
    prefix: str = ""  # What precedes a key in an error message, such as "registry.toml: variants.my-gpt.".
    base: str | None = None  # The directory or hub repository that relative paths are resolved against.
    plugin: str | None = None
    origin: str = ""  # "built-in", a plugin's name or a file's path.


class Catalog:
    """Every definition of each variant name. A later definition shadows the earlier ones."""

    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        self._definitions: dict[str, list[ConfigSource]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._definitions

    def read_file(self, path: Path, plugin: str | None = None) -> None:
        """Add the defaults and variants of a registry file."""
        document = read_toml(path)
        _validate_structure(document, path)
        for key, value in document.get("defaults", {}).items():
            if self.defaults.setdefault(key, value) != value:
                raise ZooError(f"{path}: defaults.{key} is already set. Set it in a variant instead.")

        origin = "built-in" if plugin == BUILTIN_PACKAGE else plugin or str(path)
        for name, table in document.get("variants", {}).items():
            definitions = self._definitions.setdefault(name, [])
            if definitions and definitions[-1].plugin == BUILTIN_PACKAGE and definitions[-1].table == table:
                continue  # An exact copy of a built-in variant, as in a checkout of this project, shadows nothing.
            source = ConfigSource(
                table,
                label=f"{name} ({origin})",
                prefix=f"{path}: variants.{name}.",
                base=str(path.resolve().parent),
                plugin=plugin,
                origin=origin,
            )
            definitions.append(source)

    def remove_plugin_variants(self, plugin: str) -> None:
        for name in self.list_plugin_entries(plugin):
            self._definitions[name] = [source for source in self._definitions[name] if source.plugin != plugin]
            if not self._definitions[name]:
                del self._definitions[name]

    def list_plugin_entries(self, plugin: str) -> list[str]:
        """Return the names of the variants that `plugin` defines."""
        return [
            name
            for name, definitions in self._definitions.items()
            if any(source.plugin == plugin for source in definitions)
        ]

    def get_latest_sources(self) -> dict[str, ConfigSource]:
        """Return the definition that is in effect for each name."""
        return {name: definitions[-1] for name, definitions in self._definitions.items()}

    def get_lineage(self, name: str) -> list[ConfigSource]:
        """Return the tables that make up a variant, starting with its most distant ancestor."""
        sources = [self._get_effective_source(name)]
        names = [name]
        while (parent := sources[-1].table.get("extends")) is not None:
            location = f"{sources[-1].prefix}extends"
            if not isinstance(parent, str) or parent not in self:
                raise ZooError(
                    f'{location}: no variant is called "{parent}". {suggest_names(parent, self._definitions)}'
                )
            definitions = self._definitions[parent]
            if parent == names[-1] and (index := definitions.index(sources[-1])) > 0:
                sources.append(definitions[index - 1])  # The variant extends the definition that it shadows.
                continue
            if parent in names:
                raise ZooError(f"{location}: runs in a circle: {' → '.join([*names, parent])}.")
            if len(sources) > MAX_ANCESTORS:
                raise ZooError(f"{location}: a variant may have at most {MAX_ANCESTORS} ancestors.")
            sources.append(self._get_effective_source(parent))
            names.append(parent)
        return sources[::-1]

    def _get_effective_source(self, name: str) -> ConfigSource:
        definitions = self._definitions[name]
        third_party_plugins = sorted({source.plugin for source in definitions if source.plugin} - {BUILTIN_PACKAGE})
        if definitions[-1].plugin and len(third_party_plugins) > 1:
            raise ZooError(
                f'the variant "{name}" is claimed by {" and ".join(third_party_plugins)}. '
                "Disable one with --disable-plugin."
            )
        if len(definitions) > 1 and definitions[0].plugin == BUILTIN_PACKAGE:
            logger.warning("%s hides the built-in variant of that name.", definitions[-1].label)
        return definitions[-1]


def _validate_structure(document: dict[str, Any], path: Path) -> None:
    for key, value in document.items():
        if key not in ("variants", "defaults"):
            raise ZooError(f'{path}: unknown key "{key}". Settings go under [variants.NAME].')
        if not isinstance(value, dict):
            raise ZooError(f"{path}: {key} must be a table.")
    for name, table in document.get("variants", {}).items():
        if not isinstance(table, dict):
            raise ZooError(f"{path}: variants.{name} must be a table, written [variants.{name}].")
