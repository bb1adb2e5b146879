"""The calls and the thought channel of Gemma 4."""

import json

import zoo
from zoo.plugin_api import LarkGrammar, MarkerToolParser
from zoo_plugins.tool_parsers.literals import LiteralScanner
from zoo_plugins.tool_parsers.schemas import (
    OBJECT_KEYWORDS,
    Schema,
    ToolSchema,
    get_constant_string,
    get_keywords,
    get_length_limits,
    is_plain_string,
    list_properties,
)

QUOTE = '<|"|>'


class Gemma4Parser(MarkerToolParser):
    """`<|tool_call>call:name{key:<|"|>text<|"|>,count:1}<tool_call|>`."""

    order = 50
    reasoning_start = "<|channel>thought\n"
    reasoning_end = "<channel|>"
    call_start = "<|tool_call>"
    call_end = "<tool_call|>"
    response_end_markers = ("<|tool_response>",)

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return cls.call_start in chat_template and cls.call_end in chat_template

    def list_markers(self) -> list[str]:
        markers = super().list_markers()
        return [*markers, QUOTE] if self.tools else markers

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        scanner = LiteralScanner(body, raw_string_delimiter=QUOTE)
        scanner.expect_token("call:")
        name = scanner.read_until("{").strip()
        arguments = scanner.read_members(assignment=":", closing="}")
        scanner.expect_end()
        return [zoo.ToolCall(name, arguments)]

    def format_body(self, call: zoo.ToolCall) -> str:
        return f"call:{call.name}{_format_value(call.arguments)}"

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        tool_schema = ToolSchema(tool)
        arguments = _ValueGrammar(grammar, tool_schema).add_object(tool_schema.list_parameters())
        return f"{grammar.quote_literal(f'call:{tool.name}')} {arguments}"


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_value, value)) + "]"
    return json.dumps(value)


class _ValueGrammar:
    """Translates JSON Schema to Gemma's syntax. A value with any other keyword is generated as JSON."""

    def __init__(self, grammar: LarkGrammar, tool_schema: ToolSchema) -> None:
        self._grammar = grammar
        self._tool_schema = tool_schema
        self._rule_names: dict[str, str] = {}  # by serialized schema, which terminates recursive references

    def add_object(self, properties: list[tuple[str, Schema, bool]]) -> str:
        """Return an expression for an object. Its keys are sorted, as the chat template sorts them."""
        members = [
            (f"{self._grammar.quote_literal(f'{key}:')} {self._add_value(schema)}", is_required)
            for key, schema, is_required in sorted(properties, key=lambda member: member[0].lower())
        ]
        return f'"{{" {self._grammar.add_members(members, separator=",")} "}}"'

    def _add_value(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._rule_names:
            name = self._rule_names[key] = self._grammar.reserve_name()
            alternatives = [self._add_alternative(option) for option in self._tool_schema.list_alternatives(schema)]
            self._grammar.add_rule(*alternatives, name=name)
        return self._rule_names[key]

    def _add_alternative(self, schema: Schema) -> str:
        grammar = self._grammar
        keywords = get_keywords(schema)
        constant = get_constant_string(schema)
        if constant is not None:
            return f"{grammar.quote_literal(QUOTE)} {grammar.quote_literal(constant + QUOTE)}"
        if is_plain_string(schema):
            return f"{grammar.quote_literal(QUOTE)} {grammar.add_text_until(QUOTE, *get_length_limits(schema))}"
        if schema.get("type") == "object" and "properties" in keywords and keywords <= OBJECT_KEYWORDS:
            return self.add_object(list_properties(schema))
        if schema.get("type") == "array" and keywords == {"type", "items"} and isinstance(schema["items"], dict):
            item = self._add_value(schema["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        return grammar.add_json(self._tool_schema.attach_definitions(schema))
