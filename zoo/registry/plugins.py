"""Finds plugins among installed packages, and imports unpackaged files and modules as plugins."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo.errors import ZooError

BUILTIN_PACKAGE = "gpt-zoo"
UNPACKAGED_VERSION = "unpackaged"


@dataclass
class Plugin:
    """A package, file or module that registers parts."""

    name: str
    version: str
    import_module: Callable[[], Any] = field(repr=False, compare=False)
    enabled: bool = True
    error: str | None = None  # Why it failed to load.

    @property
    def installed(self) -> bool:
        return self.version != UNPACKAGED_VERSION


def list_installed_plugins() -> list[Plugin]:
    """Return the built-in plugin first, so that others can shadow its variants, and the rest sorted by name."""
    plugins = []
    for entry_point in entry_points(group="zoo"):
        assert entry_point.dist is not None
        metadata = entry_point.dist.metadata
        plugins.append(Plugin(metadata["Name"], metadata["Version"], entry_point.load))
    return sorted(plugins, key=lambda plugin: (plugin.name != BUILTIN_PACKAGE, plugin.name))


def create_unpackaged_plugin(source: str | Path | ModuleType) -> Plugin:
    """Return the plugin for a module, or for the path of a Python file."""
    if isinstance(source, ModuleType):
        return Plugin(source.__name__, UNPACKAGED_VERSION, lambda: source)
    path = Path(source).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise ZooError(f"the plugin {source} is not a Python file that exists.")
    return Plugin(path.name, UNPACKAGED_VERSION, partial(_import_file, path))


def is_same_package(first_name: str, second_name: str) -> bool:
    return first_name.lower().replace("_", "-") == second_name.lower().replace("_", "-")


def _import_file(path: Path) -> ModuleType:
    # The module is named after the file's content, so two registries share its classes and an edit takes effect.
    source = path.read_bytes()
    module_name = f"zoo_file_{sha256(bytes(path) + source).hexdigest()[:12]}"
    if module_name in sys.modules:
        return sys.modules[module_name]

    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module
