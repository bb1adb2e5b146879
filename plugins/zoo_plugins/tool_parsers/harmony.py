"""The Harmony format of gpt-oss."""

import re
from collections.abc import Sequence

import zoo
from zoo.plugin_api import GrammarOptions, LarkGrammar, MarkerToolParser, ParseSteps, Read
from zoo_plugins.tool_parsers.history import Message, split_parallel_calls
from zoo_plugins.tool_parsers.json_calls import create_call, format_json, parse_json

START = "<|start|>assistant"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
RECIPIENT_PATTERN = re.compile(r"to=functions\.([^\s<]+)")


class HarmonyParser(MarkerToolParser):
    """A sequence of messages. Each has a header with its channel and, for a call, its recipient."""

    order = 50
    reasoning_start = f"{CHANNEL}analysis{MESSAGE}"
    reasoning_end = END

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        return CHANNEL in chat_template and MESSAGE in chat_template

    @classmethod
    def prepare_messages(cls, messages: list[Message]) -> list[Message]:
        prepared_messages = []
        for message in split_parallel_calls(messages):
            # The template renders either field of a call's message as analysis, and rejects a message with both.
            if "tool_calls" in message and message["content"] and message.get("thinking"):
                message = message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}
            prepared_messages.append(message)
        return prepared_messages

    def list_markers(self) -> list[str]:
        return [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN]

    def parse_response(self) -> ParseSteps[None]:
        marker: str | None = END
        while marker == END:
            header, marker = yield Read([MESSAGE], consumes_marker=False)
            if marker is None:
                if not header.lstrip().startswith((START, CHANNEL)):  # plain text, and not a truncated header
                    yield header
                return
            if self.tools and RECIPIENT_PATTERN.search(header):
                yield from self.read_body(CALL, prefix="", body=header)
                return
            yield Read([MESSAGE])
            if f"{CHANNEL}analysis" in header:
                _, marker = yield Read([END], stream_as="reasoning")
            else:
                _, marker = yield Read([END, CALL, RETURN], stream_as="content")
            if f"{CHANNEL}final" in header:
                return

    def parse_body(self, body: str) -> list[zoo.ToolCall]:
        header, _, arguments = body.partition(MESSAGE)
        names = RECIPIENT_PATTERN.findall(header)
        return [create_call(names[0] if names else None, parse_json(arguments))]

    def format_calls(self, calls: Sequence[zoo.ToolCall]) -> str:
        return START.join(
            f" to=functions.{call.name}{CHANNEL}commentary json{MESSAGE}{format_json(call.arguments)}{CALL}"
            for call in calls
        )

    def build_body_grammar(self, grammar: LarkGrammar, tool: zoo.Tool) -> str:
        recipient = f" to=functions.{tool.name}"
        channel = f"{CHANNEL}commentary"
        header = grammar.add_rule(*map(grammar.quote_literal, [recipient + channel, channel + recipient]))
        content_type = grammar.add_rule(*map(grammar.quote_literal, [" json", f" {CONSTRAIN}json"]))
        return f"{header} {content_type} {grammar.quote_literal(MESSAGE)} {grammar.add_json(tool.parameters)}"

    def build_grammar(self, options: GrammarOptions) -> str:
        grammar = LarkGrammar()
        alternatives = []
        if self.tools:
            call = self.build_calls_grammar(grammar, allows_parallel_calls=False)
            alternatives.append(f"{call} {grammar.quote_literal(CALL)}?")
        if not options.requires_call:
            schema = options.content_schema
            content = grammar.ANY_TEXT if schema is None else grammar.add_json(schema)
            alternatives.append(f"{grammar.quote_literal(f'{CHANNEL}final{MESSAGE}')} {content}")
        reasoning_start = grammar.quote_literal(self.reasoning_start)
        reasoning = f"({reasoning_start} {grammar.add_text_until(END)} {grammar.quote_literal(START)})?"
        return grammar.render_source(f"{reasoning} {grammar.add_rule(*alternatives)}")
