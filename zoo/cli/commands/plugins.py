"""`zoo plugins`."""

from typing import Any

import click

from zoo.cli.flags import add_registry_flags, get_current_registry, json_flag
from zoo.cli.printing import print_json, print_table


@click.command("plugins")
@json_flag
@add_registry_flags
def command(as_json: bool) -> None:
    """List the plugins, with their versions, parts and errors."""
    registry = get_current_registry()
    rows = [
        {
            "name": plugin.name,
            "version": plugin.version,
            "enabled": plugin.enabled,
            "parts": registry.list_plugin_entries(plugin.name),
            "errors": registry.list_plugin_errors(plugin),
        }
        for plugin in registry.plugins
    ]
    if as_json:
        print_json({"plugins": rows})
        return
    print_table(["plugin", "version", "adds"], ((row["name"], row["version"], _format_contents(row)) for row in rows))


def _format_contents(row: dict[str, Any]) -> str:
    if not row["enabled"]:
        return "disabled"
    lines = [f"{kind}: {', '.join(names)}" for kind, names in row["parts"].items()]
    lines += [f"ERROR: {error}" for error in row["errors"]]
    return "\n".join(lines)
