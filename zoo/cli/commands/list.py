"""`zoo list`."""

import inspect
from typing import Any

import click

from zoo.cli.flags import add_registry_flags, get_current_registry, json_flag
from zoo.cli.printing import print_json, print_table
from zoo.errors import ZooError
from zoo.registry.registry import Entry
lazy from zoo.registry.signature import get_signature


@click.command("list")
@click.argument("kind", required=False)
@json_flag
@add_registry_flags
def command(kind: str | None, as_json: bool) -> None:
    """List the variants, or the parts of one KIND with their options."""
    registry = get_current_registry()
    if kind is None or kind == "variants":
        rows = [
            {"name": name, "description": source.table.get("description", ""), "source": source.origin}
            for name, source in registry.catalog.get_latest_sources().items()
        ]
    else:
        kind_name = registry.get_kind(kind).name
        rows = [_describe_entry(entry) for entry in registry.entries if entry.kind == kind_name]

    if as_json:
        print_json({kind or "variants": rows})
        return
    if rows:
        cells = [["\n".join(value) if isinstance(value, list) else value for value in row.values()] for row in rows]
        print_table(list(rows[0]), cells)
    if kind is None:
        click.echo(f"\nKinds of part, for `zoo list KIND`: {', '.join(registry.kinds)}.", err=True)


def _describe_entry(entry: Entry) -> dict[str, Any]:
    options = []
    try:
        part = entry.import_part()
        docstring = getattr(part, "help", None) or part.__doc__ or ""  # A click command has `help`.
        description = inspect.cleandoc(docstring).partition("\n")[0]
        if isinstance(part, type):
            options = [str(option) for option in get_signature(part).options.values()]
    except ZooError as error:
        description = str(error)
    return {"name": entry.name, "description": description, "options": options, "source": entry.plugin}
