"""`zoo generate`."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
lazy from tqdm import tqdm

from zoo.cli.decoding_flags import DecodingCommand, parse_decoding_flags
from zoo.cli.flags import ModelLoader, add_model_flags, json_flag
from zoo.cli.printing import format_json
lazy from zoo.data.prompts import PromptFile, read_piped
lazy from zoo.generation.completion import Completion
lazy from zoo.generation.engine import Engine

FINISH_REASON_WARNINGS = {
    "context": "the text reached the context length. Use --slide to continue past it.",
    "blocked": "a guard blocked the text.",
    "redacted": "a guard redacted some text.",
}


@click.command("generate", cls=DecodingCommand)
@click.argument("name", metavar="MODEL")
@click.argument("prompt", required=False)
@click.option(
    "--prompts",
    "prompts_path",
    type=click.Path(allow_dash=True),
    help="File of prompts: one per line, or JSON, JSON Lines or CSV rows. Use - for stdin.",
)
@click.option("--column", "columns", multiple=True, metavar="prompt=NAME", help="The column of --prompts to read.")
@click.option("--encoding", help="Text encoding of --prompts or stdin. The default is UTF-8.")
@click.option("--batch-size", default=16, show_default=True, help="Maximum number of sequences that run at once.")
@json_flag
@add_model_flags
def command(
    name: str,
    prompt: str | None,
    prompts_path: str | None,
    columns: tuple[str, ...],
    encoding: str | None,
    batch_size: int,
    as_json: bool,
    model_loader: ModelLoader,
    **flags: Any,
) -> None:
    """Continue PROMPT, or the text on stdin. Decoding is greedy unless a flag or the variant enables sampling."""
    options = parse_decoding_flags(flags)
    if prompts_path is not None:
        if prompt is not None:
            raise click.UsageError("give a PROMPT or --prompts, not both.")
        source = sys.stdin.buffer if prompts_path == "-" else Path(prompts_path)
        with PromptFile(source, column=list(columns) or None, encoding=encoding) as prompts:
            engine = Engine(model_loader.load_for_inference(name), batch_size, frozen_model=True)
            config = engine.create_config(**options)
            prompt_count = prompts.validate_prompts(config)
            results = engine.complete_with_config(prompts, config)
            update_interval = 0.1 if sys.stderr.isatty() else 10
            progress = tqdm(results, total=prompt_count, unit=" prompts", mininterval=update_interval)
            _print_completions(progress, as_json=as_json, one_per_line=True)
        return

    if columns:
        raise click.UsageError("--column requires --prompts.")
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = read_piped(sys.stdin.buffer, encoding)
    engine = Engine(model_loader.load_for_inference(name), batch_size, frozen_model=True)
    config = engine.create_config(**options)
    if as_json or config.is_search or config.options.n > 1:
        _print_completions(engine.complete_with_config([prompt or ""], config), as_json=as_json, one_per_line=False)
        return
    stream = engine.stream_with_config(prompt or "", config)
    for text in stream:
        click.echo(text, nl=False, color=True)
    click.echo()
    explain_finish_reason(stream.completion)


def explain_finish_reason(completion: Completion) -> None:
    """Log a warning if the context length or a guard ended or changed `completion`."""
    if completion.finish_reason in FINISH_REASON_WARNINGS:
        logging.getLogger("zoo").warning(FINISH_REASON_WARNINGS[completion.finish_reason])


def _print_completions(results: Iterable[list[Completion]], *, as_json: bool, one_per_line: bool) -> None:
    """Print each completion as soon as it is available, so that memory stays bounded."""
    json_prefix = '{"completions": [\n'
    for completions in results:
        for sample_number, completion in enumerate(completions, 1):
            if as_json:
                click.echo(json_prefix + format_json(completion), nl=False)
                json_prefix = ",\n"
            elif one_per_line:
                click.echo(format_json(completion.text))
            else:
                label = f"[{sample_number}] " if len(completions) > 1 else ""
                click.echo(label + completion.text, color=True)
            explain_finish_reason(completion)
    if as_json:
        click.echo("\n]}")
