"""Detects edits to the code of third-party parts, so that results of the old code are not reused."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path

from zoo.registry.part_config import PartConfig

TRUSTED_PACKAGES = {"zoo", "zoo_plugins", "torch", "builtins"}


def fingerprint_third_party_parts(part_configs: Iterable[PartConfig]) -> dict[str, str]:
    """Return a digest of the source of each part that is not built in, keyed by "kind/name".

    The digest covers the files that define the part's class and its base classes. For a class in a plugin's
    package, it also covers the package's other modules, since the part may call them.
    """
    fingerprints = {}
    for root_config in part_configs:
        for config in root_config.list_nested_configs():
            key = f"{config.kind}/{config.name}"
            if key not in fingerprints and is_third_party(config.cls):
                sources = _collect_sources(config)
                fingerprints[key] = hashlib.blake2b(b"\0".join(sources), digest_size=8).hexdigest()
    return dict(sorted(fingerprints.items()))


def is_third_party(cls: type) -> bool:
    """Return whether `cls` is defined outside gpt-zoo, torch and the standard library."""
    package_name = cls.__module__.partition(".")[0]
    return package_name not in TRUSTED_PACKAGES and package_name not in sys.stdlib_module_names


def _collect_sources(config: PartConfig) -> list[bytes]:
    sources = []
    for cls in filter(is_third_party, config.cls.__mro__):
        if config.plugin is None:  # The rest of the file is the user's program, which may change freely.
            sources.append(_read_class_source(cls))
        else:
            sources += [path.read_bytes().replace(b"\r\n", b"\n") for path in _list_package_files(cls)]
    return sources


def _list_package_files(cls: type) -> list[Path]:
    package = sys.modules.get(cls.__module__.partition(".")[0])
    if directories := getattr(package, "__path__", None):
        return sorted(path for directory in directories for path in Path(directory).rglob("*.py"))
    module_file = getattr(package, "__file__", None)
    return [Path(module_file)] if module_file and Path(module_file).is_file() else []


def _read_class_source(cls: type) -> bytes:
    """Return the source of each method. Unlike a class, a function has its source also in a notebook."""
    members = []
    for name, member in vars(cls).items():
        if inspect.isfunction(member):
            try:
                members.append(inspect.getsource(member))
            except OSError:  # It was defined by `exec`.
                members.append(repr((member.__code__.co_code, member.__code__.co_names)))
        elif isinstance(member, int | float | str) and not name.startswith("__"):
            members.append(f"{name} = {member!r}")
    return "\n".join(members).encode()
