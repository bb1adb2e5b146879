"""`zoo quantize`."""

from typing import Any

import click

from zoo.cli.comparing import add_calibration_flags, print_comparison
from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, option_flag
lazy from zoo.compression.quantize import quantize


@click.command("quantize")
@click.argument("name", metavar="MODEL")
@click.option("--method", help="int8 (the default), int4, or another from `zoo list quantizer`.")
@click.option("--out", required=True, type=click.Path(), help="The directory to write.")
@add_calibration_flags
@option_flag
@json_flag
@add_model_flags
def command(
    name: str, method: str, out: str, data: Any, val_data: Any, options: Any, as_json: bool, model_loader: ModelLoader
) -> None:
    """Quantize a model's weights. Without --data, it calibrates on text that it generates."""
    model = model_loader.load_model(name)
    quantized_model = quantize(model, method, data=data, val_data=val_data, out=out, **options)
    print_comparison((model, quantized_model), data, val_data, as_json, {"out": out})
