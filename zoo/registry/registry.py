"""The registry of the parts, kinds and variants that one caller can use."""

import logging
import os
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from zoo.errors import ZooError, describe_exception, suggest_names
from zoo.registry import hooks
from zoo.registry.catalog import Catalog
from zoo.registry.kinds import CORE_KINDS, Kind
from zoo.registry.plugins import (
    BUILTIN_PACKAGE,
    Plugin,
    create_unpackaged_plugin,
    is_same_package,
    list_installed_plugins,
)
lazy from zoo.registry.part_config import parse_part_config  # It imports pydantic, which would slow every start.

logger = logging.getLogger("zoo")

PluginSource = str | Path | ModuleType
LOCAL_REGISTRY_FILE = Path("registry.toml")


@dataclass(frozen=True)
class Entry:
    """A registered part, which is imported on first use."""

    kind: str
    name: str
    target: Any  # A class, or "module:Class".
    plugin: str | None = None
    keywords: tuple[str, ...] = ()

    def import_part(self) -> Any:
        """Return the part's class.

        Raises:
            ZooError: Its module failed to import.
        """
        try:
            return import_target(self.target)
        except (Exception, SystemExit) as error:
            origin = f" from {self.plugin}" if self.plugin else ""
            cause = describe_exception(error)
            raise ZooError(f'the {self.kind} "{self.name}"{origin} failed to load: {cause}') from error


def import_target(target: Any) -> Any:
    """Return the object that "module:name" refers to. Any other value is returned as it is."""
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


class Registry:
    """The parts, kinds and variants that can be selected by name.

    It loads the installed plugins and then `plugins`. It reads variants from `./registry.toml`, the files in
    `ZOO_REGISTRY` and then `files`, and a later definition shadows an earlier one.

    Args:
        files: Further registry files.
        plugins: Python files or modules to load as plugins without installing them.
        disable: Installed plugins that are never imported, in addition to those in `ZOO_DISABLE_PLUGINS`.

    Raises:
        ZooError: A file is invalid, or one of `plugins` fails to load. An installed plugin that fails to load
            raises only when one of its parts is requested.
    """

    def __init__(
        self,
        files: Iterable[str | Path] = (),
        plugins: Iterable[PluginSource] = (),
        disable: Iterable[str] = (),
    ) -> None:
        self._files = [*_list_default_files(), *files]
        self._plugin_sources = list(plugins)
        self._disabled_names = [*disable, *os.environ.get("ZOO_DISABLE_PLUGINS", "").replace(",", " ").split()]
        self._initialize_contents()

    def _initialize_contents(self) -> None:
        self.kinds = {kind.name: kind for kind in CORE_KINDS}
        self.catalog = Catalog()
        self.entries: list[Entry] = []
        self._loading_plugin: str | None = None
        self._manager = pluggy.PluginManager("zoo")
        self._manager.add_hookspecs(hooks)
        self._manager.hook.zoo_register.call_historic(kwargs={"registry": self})

        self.plugins = list_installed_plugins() + [create_unpackaged_plugin(source) for source in self._plugin_sources]
        for plugin in self.plugins:
            if plugin.installed and any(is_same_package(plugin.name, name) for name in self._disabled_names):
                plugin.enabled = False
                continue
            self._load_plugin(plugin)
            if plugin.error and not plugin.installed:
                raise ZooError(f"the plugin {plugin.name} failed to load: {plugin.error}")

        files, self._files = self._files, []
        for path in files:
            self.add_variants(path)

    def add(self, kind: str, name: str, part: Any, *, keywords: Iterable[str] = ()) -> None:
        """Register a part.

        Args:
            kind: The kind of part, such as "norm".
            name: The name that selects it.
            part: A class, or "module:Class" to import it on first use.
            keywords: For a sampler, those of its options that `generate` takes directly. Passing one selects it.
        """
        self.entries.append(Entry(kind, name, part, self._loading_plugin, tuple(keywords)))

    def add_kind(
        self,
        name: str,
        base: str | type,
        *,
        default: str | None = None,
        contract: str | Callable[..., Any] | None = "zoo.testing.contracts:list_checks",
        template: Path | None = None,
    ) -> None:
        """Register a new kind of module. Variants select it, and constructors ask for its factory, by `name`.

        Args:
            name: The kind's key in a variant.
            base: The base class of its parts, or "module:Class".
            default: The part that is used when a variant names none.
            contract: A function that yields the checks that `zoo check` runs on each part.
            template: The file that `zoo new-plugin` starts a part from.

        Raises:
            ZooError: A kind with this name exists.
        """
        if name in self.kinds:
            raise ZooError(f'the kind "{name}" already exists.')
        self.kinds[name] = Kind(name, base, "layer", contract, template, self._loading_plugin)
        if default:
            self.catalog.defaults[name] = default

    def add_variants(self, path: str | Path) -> None:
        """Read the variants of a registry file."""
        path = Path(path).expanduser()
        self.catalog.read_file(path, self._loading_plugin)
        if self._loading_plugin is None:
            self._files.append(path.absolute())

    def copy_with_plugin(self, source: PluginSource) -> Registry:
        """Return a new registry with the same contents, and one more unpackaged plugin."""
        state = self.__getstate__()
        state["plugin_sources"] = [
            entry if isinstance(entry, ModuleType) else Path(entry) for entry in (*self._plugin_sources, source)
        ]
        registry = Registry.__new__(Registry)
        registry.__setstate__(state)
        return registry

    def get_kind(self, name: str) -> Kind:
        """Return the kind with this name, or raise `ZooError`."""
        if name not in self.kinds:
            suggestion = suggest_names(name, self.kinds)
            raise ZooError(f'no kind is called "{name}". {suggestion}{self.describe_unavailable_plugins()}')
        return self.kinds[name]

    def list_names(self, kind: str) -> list[str]:
        """Return the names of the parts of one kind, in the order of registration."""
        return list(dict.fromkeys(entry.name for entry in self.entries if entry.kind == kind))

    def get_entry(self, kind: str, name: str) -> Entry:
        """Return the registration of a part.

        A third-party part hides a built-in one with the same name, so a new built-in part never breaks a plugin.

        Raises:
            ZooError: No plugin registers the name, or several third-party plugins do.
        """
        matches = self._find_entries(kind, name)
        if self.is_builtin_hidden(kind, name):
            matches = [entry for entry in matches if entry.plugin != BUILTIN_PACKAGE]
            logger.warning(
                'the %s "%s" from %s hides the built-in one.', kind, name, matches[0].plugin or "your program"
            )
        if not matches:
            suggestion = suggest_names(name, self.list_names(kind))
            raise ZooError(f'no {kind} is called "{name}". {suggestion}{self.describe_unavailable_plugins()}')
        if len(matches) > 1:
            owners = " and ".join(entry.plugin or "your program" for entry in matches)
            raise ZooError(f'the {kind} "{name}" is claimed by {owners}. Disable one with --disable-plugin.')
        return matches[0]

    def is_builtin_hidden(self, kind: str, name: str) -> bool:
        """Return whether both gpt-zoo and a third party register a part with this name."""
        plugins = {entry.plugin for entry in self._find_entries(kind, name)}
        return BUILTIN_PACKAGE in plugins and len(plugins) > 1

    def create_part(self, kind: str, name: str, **options: Any) -> Any:
        """Validate `options`, and return an instance of a part that needs no injected arguments, such as a family."""
        return parse_part_config(self, kind, {"type": name, **options}).create_part({})

    def list_plugin_entries(self, plugin_name: str) -> dict[str, list[str]]:
        """Return the names that a plugin registers, by kind, and also under "kind" and "variant"."""
        names = {"kind": [kind.name for kind in self.kinds.values() if kind.plugin == plugin_name]}
        for entry in self.entries:
            if entry.plugin == plugin_name:
                names.setdefault(entry.kind, []).append(entry.name)
        names["variant"] = self.catalog.list_plugin_entries(plugin_name)
        return {kind: kind_names for kind, kind_names in names.items() if kind_names}

    def list_plugin_errors(self, plugin: Plugin) -> list[str]:
        """Return why a plugin failed to load, or why its parts are unusable. Third-party parts are imported."""
        errors = [plugin.error] if plugin.error else []
        for entry in self.entries:
            if entry.plugin != plugin.name:
                continue
            try:
                self.get_kind(entry.kind)
                self.get_entry(entry.kind, entry.name)
                if plugin.name != BUILTIN_PACKAGE:
                    entry.import_part()
            except ZooError as error:
                errors.append(str(error))
        return errors

    def describe_unavailable_plugins(self) -> str:
        """Return a sentence for each failed or disabled plugin, to append to an error about an unknown name."""
        description = ""
        for plugin in self.plugins:
            if plugin.error:
                description += f" The plugin {plugin.name} failed to load: {plugin.error}"
            elif not plugin.enabled:
                description += f" The plugin {plugin.name} is turned off."
        return description

    def _find_entries(self, kind: str, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind and entry.name == name]

    def _load_plugin(self, plugin: Plugin) -> None:
        """Run the plugin's hook. On failure, record the error and undo what it has registered."""
        self._loading_plugin = plugin.name
        previous_kinds = dict(self.kinds)
        try:
            module = plugin.import_module()
            api_version = getattr(module, "ZOO_API", hooks.PLUGIN_API)
            if api_version != hooks.PLUGIN_API:
                raise ZooError(
                    f"it is built for plugin API {api_version}, and this gpt-zoo has API {hooks.PLUGIN_API}."
                )
            if not self._manager.is_registered(module):
                self._manager.register(module, name=str(id(module)))
            if not any(hook.name == "zoo_register" for hook in self._manager.get_hookcallers(module) or ()):
                raise ZooError("it has no function zoo_register marked with @zoo.hookimpl.")
        except (Exception, SystemExit) as error:
            plugin.error = describe_exception(error)
            self.entries = [entry for entry in self.entries if entry.plugin != plugin.name]
            self.kinds = previous_kinds
            self.catalog.remove_plugin_variants(plugin.name)
        finally:
            self._loading_plugin = None

    # A model holds its registry. A copy of the model shares it, and another process loads the plugins again.

    def __deepcopy__(self, memo: dict[int, Any]) -> Registry:
        return self

    def __getstate__(self) -> dict[str, Any]:
        core_kind_names = {kind.name for kind in CORE_KINDS}
        added_kinds = {
            name: kind for name, kind in self.kinds.items() if kind.plugin is None and name not in core_kind_names
        }
        return {
            "files": self._files,
            "plugin_sources": [
                source.__name__ if isinstance(source, ModuleType) else Path(source).expanduser().absolute()
                for source in self._plugin_sources
            ],
            "disabled_names": self._disabled_names,
            "added_entries": [entry for entry in self.entries if entry.plugin is None],
            "added_kinds": added_kinds,
            "defaults": self.catalog.defaults,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._files = state["files"]
        self._plugin_sources = [
            import_module(source) if isinstance(source, str) else source for source in state["plugin_sources"]
        ]
        self._disabled_names = state["disabled_names"]
        self._initialize_contents()
        self.entries += state["added_entries"]
        self.kinds |= state["added_kinds"]
        self.catalog.defaults |= state["defaults"]


def _list_default_files() -> list[str | Path]:
    local_files = [LOCAL_REGISTRY_FILE] if LOCAL_REGISTRY_FILE.is_file() else []
    return [*local_files, *filter(None, os.environ.get("ZOO_REGISTRY", "").split(os.pathsep))]
