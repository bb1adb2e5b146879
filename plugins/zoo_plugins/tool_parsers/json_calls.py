"""Tool calls that are written as JSON objects, such as `{"name": "f", "arguments": {"x": 1}}`."""

import json
from typing import Any

import zoo
from zoo.plugin_api import LarkGrammar


def parse_json(text: str) -> Any:
    """Return the JSON value in `text`. Models often leave newlines in strings unescaped, so those are accepted."""
    return json.loads(text, strict=False)


def format_json(value: object) -> str:
    """Return `value` as the `tojson` filter of chat templates writes it."""
    return json.dumps(value, ensure_ascii=False)


def create_call(name: object, arguments: object) -> zoo.ToolCall:
    """Return a call, or raise `ValueError` unless `name` is a string and `arguments` is an object or its JSON text."""
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise ValueError("a tool call requires a name and an object of arguments.")
    return zoo.ToolCall(name, arguments)


def convert_call_object(value: object) -> zoo.ToolCall:
    """Return the call that the JSON object `value` describes, or raise `ValueError`."""
    if not isinstance(value, dict):
        raise ValueError("a tool call must be a JSON object.")
    return create_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def build_call_object_grammar(grammar: LarkGrammar, tool: zoo.Tool, arguments_key: str = "arguments") -> str:
    """Return an expression for a call object with the name of `tool` and valid arguments."""
    opening = grammar.quote_literal(f'{{"name": {format_json(tool.name)}, "{arguments_key}": ')
    return f'{opening} {grammar.add_json(tool.parameters)} "}}"'
