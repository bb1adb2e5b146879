"""`zoo inspect`."""

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, overwrite_flag
from zoo.cli.printing import print_output_path
from zoo.filesystem import check_output_path
lazy from zoo.reports.trace_report import inspect


@click.command("inspect")
@click.argument("name", metavar="MODEL")
@click.argument("text")
@click.option("--out", default="inspect.html", show_default=True, type=click.Path(), help="The HTML file to write.")
@click.option("--target", default="", help="For an encoder-decoder model, the decoder's text.")
@click.option("--compare", metavar="OTHER", help="Show where OTHER diverges from MODEL. --set then changes OTHER.")
@overwrite_flag
@json_flag
@add_model_flags
def command(
    name: str,
    text: str,
    out: str,
    target: str,
    compare: str | None,
    overwrite: bool,
    as_json: bool,
    model_loader: ModelLoader,
) -> None:
    """Show a model's attention and logit lens for a text.

    With --compare or --set, the page shows both models, and where they diverge by layer and token.
    """
    check_output_path(out, overwrite)
    model = ModelLoader({}, model_loader.placement).load_model(name)
    other_model = model_loader.load_model(compare or name) if compare or model_loader.overrides else None
    path = inspect(model, text, out, target=target, compare=other_model, overwrite=overwrite)
    print_output_path(path, as_json)
