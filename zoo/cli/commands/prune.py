"""`zoo prune`."""

from typing import Any

import click

from zoo.cli.comparing import add_calibration_flags, print_comparison
from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, option_flag
lazy from zoo.compression.prune import prune

FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command("prune")
@click.argument("name", metavar="MODEL")
@click.option("--method", help="magnitude (the default), wanda, layers, heads or neurons.")
@click.option("--amount", type=FRACTION, default=0.2, show_default=True, help="The fraction to remove.")
@click.option("--out", required=True, type=click.Path(), help="The directory to write.")
@add_calibration_flags
@option_flag
@json_flag
@add_model_flags
def command(
    name: str,
    method: str | None,
    amount: float,
    out: str,
    data: Any,
    val_data: Any,
    options: dict[str, Any],
    as_json: bool,
    model_loader: ModelLoader,
) -> None:
    """Remove weights, neurons, heads or layers from a model."""
    model = model_loader.load_model(name)
    pruned_model = prune(model, method, amount, data=data, val_data=val_data, out=out, **options)
    print_comparison((model, pruned_model), data, val_data, as_json, {"out": out})
