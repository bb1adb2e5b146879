"""The kind `tool_parser`: the syntax in which a chat model writes tool calls and reasoning."""

import json
import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from string import ascii_letters, digits
from typing import Any, ClassVar, Literal

CALL_ID_LENGTH = 9  # Mistral's chat templates require exactly nine alphanumeric characters


def create_call_id() -> str:
    """Return a random id for a tool call."""
    return "".join(secrets.choice(ascii_letters + digits) for _ in range(CALL_ID_LENGTH))


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    """The function's name."""
    parameters: dict[str, Any]
    """The JSON Schema of its arguments, which are an object."""
    strict: bool = False
    """Whether the grammar enforces `parameters` even if no call is required."""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. Two calls are equal if their names and arguments are."""

    name: str
    """The function's name."""
    arguments: dict[str, Any]
    """The arguments, by parameter name."""
    id: str = field(default_factory=create_call_id, compare=False)
    """The value that the message with this call's result gives as `tool_call_id`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the call as an element of a message's `tool_calls`, in OpenAI's format."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Read:
    """A request from `ToolParser.parse_response` to consume the model's output up to the first of `markers`.

    The `yield` evaluates to `(text, marker)`: the text before the marker, and the marker, or None if the output ended.
    """

    markers: Sequence[str] = ()
    """The strings to search for. With none, the rest of the output is consumed."""
    stream_as: Literal["content", "reasoning"] | None = None
    """The field that receives the text as it is generated. With None, only the parser receives it."""
    prefix_only: bool = False
    """Match only at the current position, after any whitespace. Without a match, nothing is consumed."""
    consumes_marker: bool = True
    """If False, the next `Read` starts at the marker and not after it."""


type ParseSteps[T] = Generator[Read | ToolCall | str, tuple[str, str | None], T]


@dataclass(frozen=True)
class GrammarOptions:
    """What the grammar of one response must allow."""

    requires_call: bool = False
    """Whether the response must consist of tool calls, after any reasoning."""
    allows_parallel_calls: bool = True
    """Whether the response may contain more than one call."""
    content_schema: dict[str, Any] | None = None
    """The JSON Schema that the content of a response without calls must satisfy."""


class ToolParser:
    """Separates reasoning and tool calls from the content of a chat model's response.

    One instance is created per request. Most parsers subclass `zoo.plugin_api.MarkerToolParser`, which implements
    `parse_response` and `build_grammar` from a few delimiters.

    Args:
        tools: The tools that the model may call. If it is empty, only reasoning is parsed.
        prompt_suffix: The end of the rendered prompt, in which the template may have opened the reasoning.
    """

    order: ClassVar[int] = 30
    """Of the parsers that match a template, the one with the lowest order is used. Built-ins start at 50."""

    supports_tools: ClassVar[bool] = True
    """False for a syntax that has only reasoning."""

    reasoning_start: ClassVar[str] = ""
    """The delimiter that opens the reasoning, if the syntax has one."""

    reasoning_end: ClassVar[str] = ""
    """The delimiter that closes the reasoning."""

    def __init__(self, tools: Sequence[Tool] = (), prompt_suffix: str = "") -> None:
        self.tools = tools
        self.prompt_suffix = prompt_suffix

    @property
    def starts_in_reasoning(self) -> bool:
        """Whether the prompt ends with `reasoning_start`, so that the response begins inside the reasoning."""
        return bool(self.reasoning_start) and self.prompt_suffix.rstrip().endswith(self.reasoning_start.rstrip())

    @classmethod
    def matches_template(cls, chat_template: str) -> bool:
        """Return whether a model with this Jinja source uses this syntax. If not, users can still select it by name."""
        return False

    @classmethod
    def prepare_messages(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the history in the form that this syntax's chat templates expect, without modifying `messages`."""
        return messages

    def list_markers(self) -> list[str]:
        """Return the syntax's delimiters. A special token that occurs in one is kept in the text that is parsed."""
        raise NotImplementedError

    def parse_response(self) -> ParseSteps[None]:
        """Parse one response while it is generated. Returning ends the generation.

        Once a `Read` has reached the end of the output, the generator is closed at its next `Read`.

        Yields:
            A `Read` to consume text, a `ToolCall` to report a call, or a string to add to the content.
        """
        raise NotImplementedError

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        """Return the text of a response that makes `calls`. `parse_response` must give them back."""
        raise NotImplementedError

    def build_grammar(self, options: GrammarOptions) -> str:
        """Return a grammar of the whole response, in llguidance's Lark syntax, in which every call is valid."""
        raise NotImplementedError
