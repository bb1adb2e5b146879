"""A `ToolParser` for the usual syntax: optional reasoning, then content, with calls between fixed delimiters."""

from collections.abc import Sequence
from typing import ClassVar

from zoo.interfaces.lark_grammar import LarkGrammar
from zoo.interfaces.tool_parser import GrammarOptions, ParseSteps, Read, Tool, ToolCall, ToolParser


class MarkerToolParser(ToolParser):
    """Implements streaming and the response grammar. A subclass defines the text between the delimiters, the body.

    It sets `call_start` and `call_end`, and implements `parse_body`, `format_body` and `build_body_grammar`.
    """

    call_start: ClassVar[str]
    """The delimiter before a body."""

    call_end: ClassVar[str] = ""
    """The delimiter after a body. If it is empty, a body extends to the next `call_start` or the response's end."""

    call_separator: ClassVar[str] = ""
    """The whitespace between two delimited bodies."""

    response_end_markers: ClassVar[tuple[str, ...]] = ()
    """Strings that end the response, in case the tokenizer does not list them as EOS tokens."""

    def parse_body(self, body: str) -> list[ToolCall]:
        """Return the calls in `body`. If it is malformed or incomplete, raise `ValueError`."""
        raise NotImplementedError

    def format_body(self, call: ToolCall) -> str:
        """Return the body for `call`."""
        raise NotImplementedError

    def build_body_grammar(self, grammar: LarkGrammar, tool: Tool) -> str:
        """Return an expression of `grammar` for the body of a valid call to `tool`."""
        raise NotImplementedError

    def list_markers(self) -> list[str]:
        """Return the delimiters of reasoning and of calls."""
        markers = [self.reasoning_start, self.reasoning_end]
        if self.tools:
            markers += [self.call_start, self.call_end, *self.response_end_markers]
        return markers

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        """Return one delimited body per call."""
        return self.call_separator.join(self.call_start + self.format_body(call) + self.call_end for call in calls)

    def parse_response(self) -> ParseSteps[None]:
        """Stream the reasoning and the content, and yield each call once its body is complete."""
        yield from self.read_reasoning()
        content_markers = [self.call_start, *self.response_end_markers] if self.tools else []
        _, marker = yield Read(content_markers, stream_as="content")
        while marker is not None and marker not in self.response_end_markers:
            marker = yield from self.read_body(self.call_end or self.call_start, prefix=self.call_start)
            if self.call_end:
                _, marker = yield Read(content_markers, stream_as="content")

    def read_reasoning(self) -> ParseSteps[None]:
        """Stream the reasoning, if the prompt has opened it or the response starts with it."""
        if not self.reasoning_start:
            return
        if not self.starts_in_reasoning:
            _, marker = yield Read([self.reasoning_start], prefix_only=True)
            if marker is None:
                return
        yield Read([self.reasoning_end], stream_as="reasoning")

    def read_body(self, terminator: str, prefix: str, body: str = "") -> ParseSteps[str | None]:
        """Read a body and yield its calls. Return `terminator`, or None if the response ended first.

        An argument may contain `terminator`, so reading continues until the body parses. If it never does, `prefix`
        and the text become content. `body` is the part of the body that the caller has already read.
        """
        while True:
            text, marker = yield Read([terminator] if terminator else [])
            body += text
            try:
                calls = self.parse_body(body)
            except ValueError, RecursionError:
                if marker is None:
                    yield prefix + body
                    return None
                body += marker
                continue
            for call in calls:  # noqa: UP028 (a list iterator has no `send`)
                yield call
            return marker

    def build_grammar(self, options: GrammarOptions) -> str:
        """Return the grammar of optional reasoning, followed by calls, JSON content or free text with valid calls."""
        grammar = LarkGrammar()
        alternatives = []
        if options.content_schema is not None and not options.requires_call:
            alternatives.append(grammar.add_json(options.content_schema))
        if self.tools:
            body = self.build_calls_grammar(grammar, options.allows_parallel_calls)
            rest_of_call = grammar.add_rule(f"{body} {grammar.quote_literal(self.call_end)}")
            if not options.requires_call and options.content_schema is None:
                text_and_call = f"({grammar.add_text_until(self.call_start)} {rest_of_call})"
                return grammar.render_source(f"{text_and_call}* {grammar.ANY_TEXT}")
            call = f"{grammar.quote_literal(self.call_start)} {rest_of_call}"
            further_calls = f"({grammar.quote_literal(self.call_separator)} {call})*"
            alternatives.append(f"{call} {further_calls}" if options.allows_parallel_calls else call)
        return grammar.render_source(f"{self.build_reasoning_grammar(grammar)} {grammar.add_rule(*alternatives)}")

    def build_calls_grammar(self, grammar: LarkGrammar, allows_parallel_calls: bool) -> str:
        """Return an expression for the body of a call to any tool. Override it if a body can hold several calls."""
        return grammar.add_rule(*(self.build_body_grammar(grammar, tool) for tool in self.tools))

    def build_reasoning_grammar(self, grammar: LarkGrammar) -> str:
        """Return an expression for the reasoning that the prompt requires or allows, which may be empty."""
        if not self.reasoning_start or self.prompt_suffix.rstrip().endswith(self.reasoning_end):
            return ""
        rest_of_reasoning = f"{grammar.add_text_until(self.reasoning_end)} {grammar.WHITESPACE}"
        if self.starts_in_reasoning:
            return rest_of_reasoning
        return f"({grammar.quote_literal(self.reasoning_start)} {rest_of_reasoning})?"
