"""The data flags and the before-and-after table of the compression commands."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from zoo.cli.flags import Command
from zoo.cli.printing import format_bytes, print_json, print_table
from zoo.cli.training_flags import add_data_flags
lazy from zoo.compression.comparison import compare
lazy from zoo.data.sources import Data
lazy from zoo.pretrained.model import Model

METRIC_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", "{:,}".format),
    "bytes": ("on disk", format_bytes),
    "tokens_per_second": ("tokens per second", "{:,.0f}".format),
    "perplexity": ("perplexity", "{:,.2f}".format),
    "kl": ("KL from the original", "{:.4f}".format),
    "agreement": ("same top token", "{:.1%}".format),
}


def add_calibration_flags(command: Command) -> Command:
    """Add the flags that name and describe the data. The command receives `data` and `val_data` as `Data` or None."""

    @add_data_flags(required=False)
    @click.option("--column", multiple=True, metavar="[FIELD=]NAME", help="The text column, or a mapping; repeatable.")
    @click.option("--encoding", help="The text encoding of the files. The default is UTF-8.")
    @wraps(command)
    def run_with_data(column: tuple[str, ...], encoding: str | None, **flags: Any) -> Any:
        for name in ("data", "val_data"):
            if flags[name] is not None:
                flags[name] = Data(flags[name], list(column) or None, encoding=encoding)
        return command(**flags)

    return run_with_data


def print_comparison(
    models: tuple[Model, Model], data: Any, val_data: Any, as_json: bool, summary: dict[str, Any]
) -> None:
    """Compare the original and the changed model. `summary` has further JSON keys, among them "out"."""
    before, after = compare(*models, data, val_data=val_data)
    if as_json:
        print_json(summary | {"before": before, "after": after})
        return
    rows = [
        [label, format_value(getattr(before, name)), format_value(getattr(after, name))]
        for name, (label, format_value) in METRIC_ROWS.items()
    ]
    print_table(["", ">before", ">after"], rows)
    text_description = "held-out text" if data or val_data else "text that the original generated"
    click.echo(f"\nMeasured on {after.tokens:,} tokens of {text_description}. Saved in {summary['out']}.")
