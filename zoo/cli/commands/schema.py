"""`zoo schema`."""

import click

from zoo.cli.flags import add_registry_flags, get_current_registry
from zoo.cli.printing import print_json
lazy from zoo.config.schema import schema


@click.command("schema")
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
@add_registry_flags
def command() -> None:
    """Print a JSON Schema that gives editors completion in registry.toml."""
    print_json(schema(get_current_registry()))
