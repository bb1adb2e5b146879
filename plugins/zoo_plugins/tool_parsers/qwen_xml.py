"""The XML-like calls of Qwen3.5 and Qwen3-Coder."""

import re
from typing import Any

import zoo
from zoo.plugin_api import LarkGrammar, MarkerToolParser
from zoo_plugins.tool_parsers.json_calls import format_json
from zoo_plugins.tool_parsers.literals import LiteralScanner
from zoo_plugins.tool_parsers.schemas import (
    Schema,
    ToolSchema,
    get_constant_string,
    get_length_limits,
    is_plain_string,
    list_properties,
)

FUNCTION_PATTERN = re.compile(r"\s*<function=([^>\n]+)>\s*+(.*)</function>\s*", re.DOTALL)
PARAMETER_PATTERN = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*+(?=<parameter=|\Z)", re.DOTALL)
PARAMETER_END = "\n</parameter>\n"
JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("integer", "number"),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


class QwenXmlParser(MarkerToolParser):
    """`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

    Strings are unquoted, so the tool's schema decides whether `1` is a number or a string. A string with a `pattern`
    or a `format` is generated in quotes, because only the JSON grammar can enforce those.
    """

    order = 50
    reasoning_start = "<think>"
    reasoning_end = "</think>"
    call_start = "<tool_call>"
    call_end = "</tool_call>"
    call_separator = "\n"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return "<function=" in chat_template and "<parameter=" in chat_template

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        function_match = FUNCTION_PATTERN.fullmatch(body)
        if function_match is None:
            raise ValueError("expected a <function> element.")
        name, parameters_text = function_match.groups()
        tool = next((tool for tool in self.tools if tool.name == name), zoo.Tool(name, {}))
        schemas = {key: schema for key, schema, _ in list_properties(tool.parameters)}
        arguments = {}
        position = 0
        while position < len(parameters_text):
            match = PARAMETER_PATTERN.match(parameters_text, position)
            if match is None:
                raise ValueError("expected a <parameter> element.")
            key, value_text = match.groups()
            arguments[key] = _parse_value(value_text, ToolSchema(tool).list_alternatives(schemas.get(key, {})))
            position = match.end()
        return [zoo.ToolCall(name, arguments)]

    def format_body(self, call: zoo.ToolCall) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else format_json(value)}{PARAMETER_END}"
            for key, value in call.arguments.items()
        )
        return f"\n<function={call.name}>\n{parameters}</function>\n"

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        tool_schema = ToolSchema(tool)
        members = []
        for key, schema, is_required in tool_schema.list_parameters():
            values = [
                _build_value_grammar(grammar, tool_schema, option) for option in tool_schema.list_alternatives(schema)
            ]
            opening = grammar.quote_literal(f"<parameter={key}>\n")
            members.append((f"{opening} {grammar.add_rule(*values)}", is_required))
        opening = grammar.quote_literal(f"\n<function={tool.name}>\n")
        return rf'{opening} {grammar.add_members(members, separator="")} "</function>\n"'


def _parse_value(text: str, alternatives: list[Schema]) -> Any:
    """Return the literal in `text` if one of the schemas in `alternatives` has its type, and otherwise `text`."""
    if any(get_constant_string(schema) == text for schema in alternatives):
        return text
    scanner = LiteralScanner(text)
    try:
        value = scanner.read_value()
        scanner.expect_end()
    except ValueError:
        return text
    for schema in alternatives:
        has_matching_type = "type" not in schema or schema["type"] in JSON_TYPES[type(value)]
        if has_matching_type and not is_plain_string(schema) and get_constant_string(schema) is None:
            return value
    return text


def _build_value_grammar(grammar: LarkGrammar, tool_schema: ToolSchema, schema: Schema) -> str:
    """Return an expression for a value and the closing tag of its parameter."""
    constant = get_constant_string(schema)
    if constant is not None:
        return grammar.quote_literal(constant + PARAMETER_END)
    if is_plain_string(schema):
        return grammar.add_text_until(PARAMETER_END, *get_length_limits(schema))
    return f"{grammar.add_json(tool_schema.attach_definitions(schema))} {grammar.quote_literal(PARAMETER_END)}"
