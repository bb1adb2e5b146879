"""The built-in parts, registered in the same way as a third-party plugin's.

Each directory lists its parts in `parts.toml`, as `name = "module:Class"` under the kind. A part's module is
imported only when the part is used.
"""

import tomllib
from pathlib import Path

import zoo

ZOO_API = 1
PACKAGE_DIRECTORY = Path(__file__).parent


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    """Register every built-in part and variant."""
    for manifest in sorted(PACKAGE_DIRECTORY.glob("*/parts.toml")):
        _register_manifest(registry, manifest)
    variants_file = PACKAGE_DIRECTORY / "registry.toml"
    if not variants_file.exists():  # A wheel has the file in this package, and a checkout has it at its root.
        variants_file = PACKAGE_DIRECTORY.parents[1] / "registry.toml"
    registry.add_variants(variants_file)


def _register_manifest(registry: zoo.Registry, manifest: Path) -> None:
    package = f"{__name__}.{manifest.parent.name}"
    for kind, parts in tomllib.loads(manifest.read_text(encoding="utf-8")).items():
        for name, entry in parts.items():
            if isinstance(entry, str):
                entry = {"class": entry}
            registry.add(kind, name, f"{package}.{entry['class']}", keywords=entry.get("keywords", ()))
