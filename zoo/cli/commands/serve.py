"""`zoo serve`."""

from typing import Any

import click

from zoo.cli.flags import ModelLoader, add_model_flags, parse_value
lazy from zoo.serving.serve import serve


@click.command("serve")
@click.argument("names", nargs=-1, required=True, metavar="MODEL...")
@click.option("--host", default="127.0.0.1", show_default=True, help="A non-loopback address requires an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 selects a free port.")
@click.option("--api-key", envvar="ZOO_API_KEY", show_envvar=True, help="The bearer token that clients must send.")
@click.option("--slots", type=click.IntRange(1, 1024), default=16, show_default=True, help="Concurrent sequences.")
@click.option("--max-queue", type=click.IntRange(0), default=256, show_default=True, help="Maximum waiting sequences.")
@click.option(
    "--cache-gb", type=click.FloatRange(0, min_open=True), help="KV cache budget; by default, a quarter of the memory."
)
@click.option("--guard", "guards", multiple=True, help="A guard for every request, as a name or a table.")
@click.option("--tool-parser", help="The call syntax. By default it is detected from the chat template.")
@click.option("--chat-template-kwargs", metavar="TABLE", help="Template variables, such as {enable_thinking = false}.")
@add_model_flags
def command(
    names: list[str],
    guards: list[str],
    tool_parser: str | None,
    chat_template_kwargs: str | None,
    model_loader: ModelLoader,
    **options: Any,
) -> None:
    """Serve models over OpenAI's API, with a playground at /."""
    if guards:
        options["guards"] = [parse_value(guard) for guard in guards]
    if tool_parser:
        options["tool_parser"] = parse_value(tool_parser)
    if chat_template_kwargs:
        options["chat_template_kwargs"] = parse_value(chat_template_kwargs)
    serve((model_loader.load_for_inference(name) for name in names), **options)
