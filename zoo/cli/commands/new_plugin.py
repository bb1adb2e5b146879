"""The `zoo new-plugin` command."""

import shlex

import click

from zoo.cli.flags import add_registry_flags, get_current_registry, json_flag
from zoo.cli.printing import print_json
lazy from zoo.scaffold import new_plugin


@click.command("new-plugin")
@click.argument("name")
@click.option("--kind", default="norm", show_default=True, help="The kind of part to generate.")
@click.option("--out", type=click.Path(), help="The output directory. The default is ./NAME.")
@json_flag
@add_registry_flags
def command(name: str, kind: str, out: str | None, as_json: bool) -> None:
    """Generate a plugin package with one working part."""
    output_directory = new_plugin(name, kind, out, registry=get_current_registry())
    if as_json:
        print_json({"folder": output_directory})
    else:
        click.echo(output_directory)
    quoted_directory = shlex.quote(str(output_directory.absolute()))
    click.echo(f"Next: pip install -e {quoted_directory}, and then: zoo check {name}", err=True)
