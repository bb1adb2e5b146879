"""Generates a plugin package from the templates in package/ and parts/."""

import keyword
import re
from pathlib import Path
from string import Template

from zoo.errors import ZooError
from zoo.filesystem import write_atomically
from zoo.registry.hooks import PLUGIN_API
from zoo.registry.plugins import BUILTIN_PACKAGE, is_same_package
from zoo.registry.registry import Registry

TEMPLATE_DIRECTORY = Path(__file__).parent / "package"
PACKAGE_TEMPLATES = {
    "pyproject.toml": TEMPLATE_DIRECTORY / "pyproject.toml.in",
    "README.md": TEMPLATE_DIRECTORY / "README.md.in",
    "$module/__init__.py": TEMPLATE_DIRECTORY / "register.py.in",
    "tests/test_contract.py": TEMPLATE_DIRECTORY / "test.py.in",
}
NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
BUILTIN_MODULE = "zoo_plugins"


def new_plugin(
    name: str, kind: str = "norm", out: str | Path | None = None, *, registry: Registry | None = None
) -> Path:
    """Write an installable plugin package with one working part and its contract tests.

    Args:
        name: The name of both the package and its part.
        kind: The kind of the part.
        out: The output directory. The default is `./name`.
        registry: The registry that defines `kind`.

    Returns:
        The output directory.

    Raises:
        ZooError: If `name` is invalid or taken, `kind` has no template, or the output directory is not empty.
    """
    registry = registry or Registry()
    part_template = registry.get_kind(kind).template
    if part_template is None:
        raise ZooError(f'the plugin that adds the kind "{kind}" has no template for it.')
    if not NAME_PATTERN.fullmatch(name):
        raise ZooError(f'"{name}" cannot name a plugin. Use letters, digits and single hyphens, such as my-{kind}.')
    if name in registry.list_names(kind):
        raise ZooError(f'there is already a {kind} called "{name}". Choose another name.')
    module_name = "zoo_" + name.lower().replace("-", "_").removeprefix("zoo_")
    if module_name == BUILTIN_MODULE or is_same_package(name, BUILTIN_PACKAGE):
        raise ZooError(f'"{name}" cannot name a plugin, because it would replace a package of gpt-zoo itself.')

    values = {"name": name, "kind": kind, "module": module_name, "Class": _derive_class_name(name), "api": PLUGIN_API}
    templates = PACKAGE_TEMPLATES | {"$module/part.py": part_template}
    output_directory = Path(out or name)
    with write_atomically(output_directory) as temporary_directory:
        for relative_path, template_path in templates.items():
            path = temporary_directory / Template(relative_path).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            template = Template(template_path.read_text(encoding="utf-8"))
            path.write_text(template.substitute(values), encoding="utf-8")
    return output_directory


def _derive_class_name(name: str) -> str:
    class_name = "".join(word.capitalize() for word in re.split("[-_]", name))
    return f"{class_name}Part" if keyword.iskeyword(class_name) else class_name
