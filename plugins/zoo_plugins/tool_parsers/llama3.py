"""The JSON calls of Llama 3.1 and later."""

import re
from collections.abc import Sequence

import zoo
from zoo.plugin_api import GrammarOptions, LarkGrammar, MarkerToolParser, ParseSteps, Read
from zoo_plugins.tool_parsers.history import Message, split_parallel_calls
from zoo_plugins.tool_parsers.json_calls import build_call_object_grammar, convert_call_object, format_json
from zoo_plugins.tool_parsers.literals import LiteralScanner

PYTHON_TAG = "<|python_tag|>"


class Llama3Parser(MarkerToolParser):
    """A response that consists of `{"name": ..., "parameters": ...}`, optionally after `<|python_tag|>`."""

    order = 50
    call_start = PYTHON_TAG
    call_end = "<|eom_id|>"

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return "<|start_header_id|>" in chat_template and "ipython" in chat_template

    @classmethod
    def prepare_messages(cls, messages: list[Message]) -> list[Message]:
        return split_parallel_calls(messages)

    def parse_response(self) -> ParseSteps[None]:
        if self.tools:
            _, marker = yield Read([PYTHON_TAG], prefix_only=True)
            _, next_character = yield Read(["{"], prefix_only=True, consumes_marker=False)
            if marker or next_character:
                yield from self.read_body(self.call_end, prefix="")
                return
        yield Read(stream_as="content")

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        scanner = LiteralScanner(body)
        calls: list[zoo.ToolCall] = []
        while not calls or not scanner.is_at_end():
            calls.append(convert_call_object(scanner.read_value()))
            scanner.skip_token(";")
        # Nothing else distinguishes a call from an answer in JSON.
        if not {call.name for call in calls} <= {tool.name for tool in self.tools}:
            raise ValueError("the object does not name a tool.")
        return calls

    def format_calls(self, calls: Sequence[zoo.ToolCall]) -> str:
        return "; ".join(format_json({"name": call.name, "parameters": call.arguments}) for call in calls)

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        return build_call_object_grammar(grammar, tool, arguments_key="parameters")

    def build_grammar(self, options: GrammarOptions) -> str:
        grammar = LarkGrammar()
        alternatives = []
        if self.tools:
            call = self.build_calls_grammar(grammar, allows_parallel_calls=False)
            alternatives.append(f"{grammar.quote_literal(PYTHON_TAG)}? {call}")
        if not options.requires_call and options.content_schema is not None:
            alternatives.append(grammar.add_json(options.content_schema))
        elif not options.requires_call:
            call_pattern = rf"/\s*(\{{|{re.escape(PYTHON_TAG)})(?s:.*)/"
            alternatives.append(grammar.add_rule(f"{grammar.ANY_TEXT} & ~{call_pattern}", name="TEXT"))
        return grammar.render_source(grammar.add_rule(*alternatives))
