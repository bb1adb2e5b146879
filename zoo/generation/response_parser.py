"""Runs a `ToolParser` on text that arrives in arbitrary chunks."""

from dataclasses import dataclass

from zoo.generation.text import find_partial_match
from zoo.interfaces.tool_parser import Read, ToolCall, ToolParser


@dataclass(frozen=True)
class Delta:
    """An increment of a response. Exactly one field is set."""

    content: str = ""
    """Further text of the answer."""
    reasoning: str = ""
    """Further text of the reasoning."""
    tool_call: ToolCall | None = None
    """A complete tool call."""


class ResponseParser:
    """Converts the chunks of one response to deltas. The joined deltas do not depend on how the text is chunked.

    Whitespace at the start and the end of the content and of the reasoning is removed, unless the response has no
    marker at all, in which case the content is the unchanged text.

    Args:
        tool_parser: Defines the syntax.
        allows_parallel_calls: If False, the response is complete after its first tool call.
    """

    def __init__(self, tool_parser: ToolParser, allows_parallel_calls: bool = True) -> None:
        self._steps = tool_parser.parse_response()
        self._allows_parallel_calls = allows_parallel_calls
        self._buffer = ""
        self._consumed_chunks: list[str] = []  # the text that the current `Read` has consumed
        self._trailing_whitespace = {"content": "", "reasoning": ""}
        self._started_fields: set[str] = set()
        self._has_marker = False
        self._deltas: list[Delta] = []
        self._read: Read | None = None
        self._resume_parser(None)

    @property
    def is_complete(self) -> bool:
        """Whether the parser accepts no more text."""
        return self._read is None

    def parse_chunk(self, text: str, last: bool = False) -> list[Delta]:
        """Parse the next chunk, and return the deltas that it completes. `last` marks the end of the response."""
        self._buffer += text
        while self._read is not None:
            read_text = self._match_prefix if self._read.prefix_only else self._read_until_marker
            result = read_text(self._read, last)
            if result is None:
                break
            is_exhausted = result[1] is None and not self._read.prefix_only
            self._resume_parser(result)
            if is_exhausted:
                self._read = None
        if last and not self._has_marker and self._trailing_whitespace["content"]:
            self._deltas.append(Delta(content=self._trailing_whitespace["content"]))
        deltas, self._deltas = self._deltas, []
        return deltas

    def _resume_parser(self, result: tuple[str, str | None] | None) -> None:
        """Send `result` to the parser, and run it to its next `Read` or its end."""
        self._read = None
        try:
            step = next(self._steps) if result is None else self._steps.send(result)
            while not isinstance(step, Read):
                if isinstance(step, str):
                    self._emit_text("content", step)
                else:
                    self._has_marker = True
                    self._deltas.append(Delta(tool_call=step))
                    if not self._allows_parallel_calls:
                        return
                step = next(self._steps)
        except StopIteration:
            return
        self._read = step

    def _match_prefix(self, read: Read, last: bool) -> tuple[str, str | None] | None:
        """Return the result of a `Read` with `prefix_only`, or None if it depends on further text."""
        text = self._buffer.lstrip()
        if not last and any(marker.startswith(text) and marker != text for marker in read.markers):
            return None
        matches = [marker for marker in read.markers if text.startswith(marker)]
        if not matches:
            return "", None
        marker = max(matches, key=len)
        if read.consumes_marker:
            self._buffer = text.removeprefix(marker)
            self._has_marker = True
        return "", marker

    def _read_until_marker(self, read: Read, last: bool) -> tuple[str, str | None] | None:
        """Consume the buffer up to the first marker. Return the result of `read`, or None if it needs further text."""
        matches = [(self._buffer.find(marker), marker) for marker in read.markers if marker in self._buffer]
        if matches:
            end, marker = min(matches)
        else:
            end = len(self._buffer) if last else find_partial_match(self._buffer, read.markers)
            marker = ""
        chunk = self._buffer[:end]
        self._buffer = self._buffer[end + len(marker) if read.consumes_marker else end :]
        self._consumed_chunks.append(chunk)
        if read.stream_as is not None:
            self._emit_text(read.stream_as, chunk)
        if not matches and not last:
            return None
        self._has_marker |= bool(matches)
        text = "".join(self._consumed_chunks)
        self._consumed_chunks.clear()
        return text, marker or None

    def _emit_text(self, field: str, chunk: str) -> None:
        text = self._trailing_whitespace[field] + chunk
        if field not in self._started_fields and (self._has_marker or field == "reasoning"):
            text = text.lstrip()
        stripped_text = text.rstrip()
        self._trailing_whitespace[field] = text[len(stripped_text) :]
        if stripped_text:
            self._started_fields.add(field)
            self._deltas.append(Delta(content=stripped_text) if field == "content" else Delta(reasoning=stripped_text))
