"""The two call syntaxes of Mistral's models."""

import hashlib
from collections.abc import Sequence

import zoo
from zoo.plugin_api import LarkGrammar, MarkerToolParser
from zoo_plugins.tool_parsers.history import Message
from zoo_plugins.tool_parsers.json_calls import (
    build_call_object_grammar,
    convert_call_object,
    create_call,
    format_json,
    parse_json,
)

ARGUMENTS_MARKER = "[ARGS]"
CALL_ID_MARKER = "[CALL_ID]"  # Mistral Small 3.2 writes an id between the name and the arguments
CALL_ID_LENGTH = 9


class MistralParser(MarkerToolParser):
    """`[TOOL_CALLS]name[ARGS]{...}`, with reasoning in `[THINK]`, as in Ministral 3 and Magistral."""

    order = 50
    reasoning_start = "[THINK]"
    reasoning_end = "[/THINK]"
    call_start = "[TOOL_CALLS]"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return cls.call_start in chat_template and ARGUMENTS_MARKER in chat_template

    @classmethod
    def prepare_messages(cls, messages: list[Message]) -> list[Message]:
        prepared_messages = _shorten_call_ids(messages)
        for message in prepared_messages:
            if reasoning := message.get("reasoning_content"):  # the templates do not read this key
                message["content"] = f"{cls.reasoning_start}{reasoning}{cls.reasoning_end}{message['content']}"
        return prepared_messages

    def list_markers(self) -> list[str]:
        markers = super().list_markers()
        return [*markers, ARGUMENTS_MARKER, CALL_ID_MARKER] if self.tools else markers

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        header, _, arguments = body.partition(ARGUMENTS_MARKER)
        name = header.partition(CALL_ID_MARKER)[0].strip()
        return [create_call(name, parse_json(arguments))]

    def format_body(self, call: zoo.ToolCall) -> str:
        return call.name + ARGUMENTS_MARKER + format_json(call.arguments)

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        return f"{grammar.quote_literal(tool.name + ARGUMENTS_MARKER)} {grammar.add_json(tool.parameters)}"


class MistralListParser(MarkerToolParser):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`, as in Mistral Nemo and Mistral 7B v0.3."""

    order = 60
    call_start = "[TOOL_CALLS]"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return cls.call_start in chat_template

    @classmethod
    def prepare_messages(cls, messages: list[Message]) -> list[Message]:
        return _shorten_call_ids(messages)

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        call_objects = parse_json(body)
        if not isinstance(call_objects, list):
            raise ValueError("tool calls must be a JSON array.")
        return [convert_call_object(call_object) for call_object in call_objects]

    def format_calls(self, calls: Sequence[zoo.ToolCall]) -> str:
        return self.call_start + format_json([{"name": call.name, "arguments": call.arguments} for call in calls])

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        return build_call_object_grammar(grammar, tool)

    def build_calls_grammar(self, grammar: LarkGrammar, allows_parallel_calls: bool) -> str:
        call = super().build_calls_grammar(grammar, allows_parallel_calls)
        further_calls = f'(", " {call})*' if allows_parallel_calls else ""
        return f'"[" {call} {further_calls} "]"'


def _shorten_call_ids(messages: list[Message]) -> list[Message]:
    """Return copies of `messages` whose call ids have the nine alphanumeric characters that the templates require."""
    copied_messages = [dict(message) for message in messages]
    for message in copied_messages:
        if "tool_call_id" in message:
            message["tool_call_id"] = _shorten_call_id(message["tool_call_id"])
        if "tool_calls" in message:
            calls = message["tool_calls"]
            message["tool_calls"] = [
                call | {"id": _shorten_call_id(call["id"])} if "id" in call else call for call in calls
            ]
    return copied_messages


def _shorten_call_id(call_id: object) -> str:
    text = str(call_id)
    if len(text) == CALL_ID_LENGTH and text.isalnum():
        return text
    return hashlib.sha256(text.encode()).hexdigest()[:CALL_ID_LENGTH]
