"""`zoo report`."""

import click

from zoo.cli.flags import json_flag, overwrite_flag
from zoo.cli.printing import print_output_path
lazy from zoo.reports.run_report import report


@click.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--out", default="report.html", show_default=True, type=click.Path(), help="The HTML file to write.")
@overwrite_flag
@json_flag
def command(runs: list[str], out: str, overwrite: bool, as_json: bool) -> None:
    """Compare training runs on one page."""
    print_output_path(report(runs, out, overwrite=overwrite), as_json)
