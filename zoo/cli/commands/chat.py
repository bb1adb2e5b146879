"""`zoo chat`."""

import json
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from zoo.cli.commands.generate import explain_finish_reason
from zoo.cli.decoding_flags import DecodingCommand, parse_decoding_flags
from zoo.cli.flags import ModelLoader, add_model_flags, json_flag, parse_value
from zoo.cli.printing import print_json
from zoo.errors import ZooError
from zoo.filesystem import read_text
lazy from zoo.generation.chat import Chat, Messages

TOOL_CHOICE_MODES = ("auto", "none", "required")


@click.command("chat", cls=DecodingCommand)
@click.argument("name", metavar="MODEL")
@click.option("--system", help="The system message.")
@click.option(
    "--tools",
    "tools_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="JSON file with a list of tools in OpenAI's format. After a call, the next input line is its result.",
)
@click.option("--tool-choice", default="auto", show_default=True, help="auto, none, required, or the name of a tool.")
@click.option("--parallel-tool-calls/--no-parallel-tool-calls", default=True, help="Allow several calls per answer.")
@click.option("--tool-parser", help="The call syntax. By default it is detected from the chat template.")
@click.option("--chat-template-kwargs", metavar="TABLE", help="Template variables, such as {enable_thinking = false}.")
@json_flag
@add_model_flags
def command(
    name: str,
    system: str | None,
    tools_path: Path | None,
    tool_choice: str,
    parallel_tool_calls: bool,
    tool_parser: str | None,
    chat_template_kwargs: str | None,
    as_json: bool,
    model_loader: ModelLoader,
    **flags: Any,
) -> None:
    """Chat with a model, one line per turn. Ctrl-C ends an answer, and Ctrl-D ends the chat."""
    options: Any = parse_decoding_flags(flags) | {
        "tools": _read_tools(tools_path) if tools_path else None,
        "tool_choice": tool_choice if tool_choice in TOOL_CHOICE_MODES else {"name": tool_choice},
        "parallel_tool_calls": parallel_tool_calls,
        "tool_parser": parse_value(tool_parser) if tool_parser else None,
        "chat_template_kwargs": parse_value(chat_template_kwargs) if chat_template_kwargs else None,
    }
    chat = Chat(model_loader.load_for_inference(name), system, frozen_model=True, **options)
    while (messages := _read_messages(chat)) is not None:
        try:
            _print_answer(chat, messages, to_stderr=as_json)
        except ZooError as error:
            if not sys.stdin.isatty():
                raise
            click.echo(f"Error: {error}", err=True)  # an interactive chat continues after an invalid turn
    if as_json:
        print_json({"messages": chat.messages})


def _read_tools(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ZooError(f"{path} is not valid JSON: {error}") from None


def _print_answer(chat: Chat, messages: Messages, *, to_stderr: bool) -> None:
    """Stream one answer. Reasoning goes to stderr, and each tool call is one line of JSON."""
    previous_field = None
    with suppress(KeyboardInterrupt), closing(chat.stream_deltas(messages)) as deltas:
        for delta in deltas:
            field = "reasoning" if delta.reasoning else "content"
            if previous_field is not None and (field != previous_field or delta.tool_call):
                click.echo(err=to_stderr or previous_field == "reasoning")
            if delta.tool_call is not None:
                field = "tool_call"
                call = {"name": delta.tool_call.name, "arguments": delta.tool_call.arguments}
                click.echo(json.dumps(call, ensure_ascii=False), nl=False, err=to_stderr)
            elif delta.reasoning:
                click.secho(delta.reasoning, nl=False, err=True, dim=True)
            else:
                click.echo(delta.content, nl=False, err=to_stderr)
            previous_field = field
    click.echo(err=to_stderr)
    if chat.completion:
        explain_finish_reason(chat.completion)
    if chat.dropped_message_count:
        click.echo(f"Note: the oldest {chat.dropped_message_count} messages no longer fit the context.", err=True)


def _read_messages(chat: Chat) -> Messages | None:
    """Read one result per pending tool call, or else one user message. Return None at the end of the input."""
    pending_calls = chat.messages[-1].get("tool_calls", []) if chat.messages else []
    if not pending_calls:
        return _read_line("> ")
    results = []
    for call in pending_calls:
        line = _read_line(f"{call['function']['name']} result> ")
        if line is None:
            return None
        results.append({"role": "tool", "tool_call_id": call["id"], "content": line})
    return results


def _read_line(prompt: str) -> str | None:
    """Return the next line that is not blank, or None at the end of the input."""
    while True:
        if sys.stdin.isatty():
            click.echo(prompt, nl=False, err=True)
        try:
            line = input()
        except EOFError, KeyboardInterrupt:
            return None
        if line.strip():
            return line
