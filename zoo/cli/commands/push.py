"""The `zoo push` command."""

import click

from zoo.cli.flags import json_flag, overwrite_flag
from zoo.cli.printing import print_json
lazy from zoo.checkpoint.push import push


@click.command("push")
@click.argument("directory", type=click.Path())
@click.argument("hub_id")
@click.option("--public", is_flag=True, help="Create a public repository, or allow a push to an existing public one.")
@overwrite_flag
@json_flag
def command(directory: str, hub_id: str, public: bool, overwrite: bool, as_json: bool) -> None:
    """Upload a saved model to the hub, privately by default."""
    url = push(directory, hub_id, public=public, overwrite=overwrite)
    if as_json:
        print_json({"url": url})
    else:
        click.echo(url)
