"""Hermes-style JSON calls, and reasoning in `<think>` tags."""

import zoo
from zoo.plugin_api import LarkGrammar, MarkerToolParser
from zoo_plugins.tool_parsers.json_calls import build_call_object_grammar, convert_call_object, format_json, parse_json


class HermesParser(MarkerToolParser):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as in Hermes, Qwen2.5, Qwen3 and Granite 4."""

    order = 60
    reasoning_start = "<think>"
    reasoning_end = "</think>"
    call_start = "<tool_call>"
    call_end = "</tool_call>"
    call_separator = "\n"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return cls.call_start in chat_template

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        return [convert_call_object(parse_json(body))]

    def format_body(self, call: zoo.ToolCall) -> str:
        return f"\n{format_json({'name': call.name, 'arguments': call.arguments})}\n"

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        return rf'"\n" {build_call_object_grammar(grammar, tool)} "\n"'


class ThinkParser(MarkerToolParser):
    """Reasoning in `<think>` tags, for a template that has no tool calls."""

    order = 90
    supports_tools = False
    reasoning_start = "<think>"
    reasoning_end = "</think>"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return cls.reasoning_start in chat_template or cls.reasoning_end in chat_template
