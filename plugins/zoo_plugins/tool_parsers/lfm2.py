"""The Python-style calls of LFM2 and LFM2.5."""

from collections.abc import Sequence

import zoo
from zoo.plugin_api import LarkGrammar, MarkerToolParser
from zoo_plugins.tool_parsers.history import Message
from zoo_plugins.tool_parsers.json_calls import convert_call_object, format_json
from zoo_plugins.tool_parsers.literals import LiteralScanner
from zoo_plugins.tool_parsers.schemas import ToolSchema


class Lfm2Parser(MarkerToolParser):
    """`<|tool_call_start|>[name(key="text", count=1), ...]<|tool_call_end|>`."""

    order = 50
    reasoning_start = "<think>"
    reasoning_end = "</think>"
    call_start = "<|tool_call_start|>"
    call_end = "<|tool_call_end|>"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return "List of tools: " in chat_template or cls.call_start in chat_template

    @classmethod
    def prepare_messages(cls, messages: list[Message]) -> list[Message]:
        prepared_messages = [dict(message) for message in messages]
        for message in prepared_messages:
            if tool_calls := message.pop("tool_calls", None):  # the template renders only `content`
                calls = [convert_call_object(call["function"]) for call in tool_calls]
                message["content"] = cls().format_calls(calls) + message["content"]
        return prepared_messages

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        scanner = LiteralScanner(body)
        scanner.expect_token("[")
        calls: list[zoo.ToolCall] = []
        while scanner.has_next_item("]", is_first=not calls):
            name = scanner.read_until("(").strip()
            calls.append(zoo.ToolCall(name, scanner.read_members(assignment="=", closing=")")))
        scanner.expect_end()
        return calls

    def format_body(self, call: zoo.ToolCall) -> str:
        arguments = ", ".join(f"{key}={_format_value(value)}" for key, value in call.arguments.items())
        return f"{call.name}({arguments})"

    def format_calls(self, calls: Sequence[zoo.ToolCall]) -> str:
        return f"{self.call_start}[{', '.join(map(self.format_body, calls))}]{self.call_end}"

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        tool_schema = ToolSchema(tool)
        members = []
        for key, schema, is_required in tool_schema.list_parameters():
            value = grammar.add_json(tool_schema.attach_definitions(schema))
            members.append((f"{grammar.quote_literal(f'{key}=')} {value}", is_required))
        return f'{grammar.quote_literal(f"{tool.name}(")} {grammar.add_members(members, separator=", ")} ")"'

    def build_calls_grammar(self, grammar: LarkGrammar, allows_parallel_calls: bool) -> str:
        call = super().build_calls_grammar(grammar, allows_parallel_calls)
        further_calls = f'(", " {call})*' if allows_parallel_calls else ""
        return f'"[" {call} {further_calls} "]"'


def _format_value(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else format_json(value)
