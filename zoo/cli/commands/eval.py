"""`zoo eval`."""

from pathlib import Path
from typing import Any

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, option_flag
from zoo.cli.printing import print_json, print_table
lazy from zoo.data.sources import Data
lazy from zoo.evaluation.evaluate import evaluate


@click.command("eval")
@click.argument("names", nargs=-1, required=True, metavar="MODEL...")
@click.option("--task", help="perplexity (the default), or another from `zoo list task`.")
@click.option("--data", multiple=True, required=True, metavar="PATH", help="A file, directory or glob; repeatable.")
@click.option("--column", multiple=True, help="The text column, or NAME=COLUMN, such as prompt=Ticket; repeatable.")
@click.option("--encoding", help="The encoding of the data files. By default, UTF-8.")
@click.option("--window", type=int, help="For perplexity: the tokens in one window. By default, the context length.")
@click.option("--stride", type=int, help="For perplexity: the tokens between windows. By default, the window.")
@click.option(
    "--chat-template/--no-chat-template",
    default=None,
    help="Whether prompt/completion rows go through the model's chat template, as they do by default.",
)
@option_flag
@json_flag
@add_model_flags
def command(
    names: tuple[str, ...],
    task: str | None,
    data: tuple[str, ...],
    column: tuple[str, ...],
    encoding: str | None,
    options: dict[str, Any],
    as_json: bool,
    model_loader: ModelLoader,
    **task_flags: Any,
) -> None:
    """Evaluate one or more models on a task."""
    options |= {name: value for name, value in task_flags.items() if value is not None}
    sources = [source if source.startswith("hf:") else Path(source) for source in data]
    dataset = Data(sources, column, encoding=encoding)
    for name in names[1:]:
        model_loader.outline_model(name)  # reports a misspelled name before the first model runs
    results = [evaluate(model_loader.load_for_inference(name), dataset, task, **options) for name in names]
    if as_json:
        single_result = results[0] if len(results) == 1 else {}
        print_json(single_result | {"results": results})
        return
    first_values = {key: value for result in results for key, value in result.items()}
    headings = [key if isinstance(value, str) else f">{key}" for key, value in first_values.items()]
    print_table(headings, ([_format_metric(result.get(key, "")) for key in first_values] for result in results))


def _format_metric(value: object) -> object:
    return f"{value:.4f}" if isinstance(value, float) else value
