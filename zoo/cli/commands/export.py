"""The `zoo export` command."""

from typing import Any

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, option_flag, overwrite_flag
from zoo.cli.printing import print_json
lazy from zoo.pretrained.export import check_export_output, export


@click.command("export")
@click.argument("name", metavar="MODEL")
@click.option("--format", "format_name", required=True, help="hf, gguf, or another from `zoo list exporter`.")
@click.option("--out", "output", required=True, type=click.Path(), help="The output directory or file.")
@click.option("--precision", help="For gguf: float32 (the default), float16, bfloat16, q8_0 or q4_0.")
@option_flag
@overwrite_flag
@json_flag
@add_model_flags
def command(
    name: str,
    format_name: str,
    output: str,
    precision: str | None,
    options: dict[str, Any],
    overwrite: bool,
    as_json: bool,
    model_loader: ModelLoader,
) -> None:
    """Export a model for transformers, llama.cpp or another tool."""
    if precision:
        options |= {"precision": precision.lower()}
    # The options and the output path are validated before the weights load.
    model_loader.registry.create_part("exporter", format_name, **options)
    check_export_output(model_loader.outline_model(name), output, overwrite)
    path = export(model_loader.load_model(name), output, format_name, overwrite=overwrite, **options)
    if as_json:
        print_json({"format": format_name, "out": path})
    else:
        click.echo(path)
