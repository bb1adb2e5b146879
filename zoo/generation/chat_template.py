"""Renders and tokenizes a chat with the model's own template, so that no message can forge a special token."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from zoo.errors import ZooError, describe_exception
from zoo.generation.chat_messages import Message, validate_messages, validate_tools
from zoo.generation.template_sandbox import render_template
from zoo.interfaces.tokenizer import Tokenizer

type MessagePreparer = Callable[[list[Message]], list[Message]]

RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
MAX_NESTING_DEPTH = 64  # of a message, a tool or a template variable
TAG_PATTERN = re.compile(r"""[<\[][^\s<>\[\]'"]+[>\]]""")  # such as </think>


def render_chat(
    tokenizer: Tokenizer,
    messages: str | Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    prepare_messages: MessagePreparer | None = None,
) -> str:
    """Return the chat as text. The parameters are those of `encode_chat`.

    Tokenize a chat with `encode_chat`: in this text, a special token that a message spells out looks like a real one.
    """
    template = ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs, prepare_messages=prepare_messages)
    escaped_text = template.render_messages(
        template.escape_messages(messages), add_generation_prompt=add_generation_prompt
    )
    return template.unescape_text(escaped_text)


def encode_chat(
    tokenizer: Tokenizer,
    messages: str | Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    prepare_messages: MessagePreparer | None = None,
) -> list[int]:
    """Return the token ids of a chat. A special token in `messages`, `tools` or `template_kwargs` is plain text.

    Args:
        tokenizer: A tokenizer that has a `chat_template`.
        messages: Messages in any form that `validate_messages` accepts.
        tools: The functions that the model may call, as in OpenAI's API.
        template_kwargs: Further variables for the template, such as `enable_thinking`.
        add_generation_prompt: Whether to end with the tokens that start the assistant's answer.
        prepare_messages: Adapts the messages to the template after they are escaped, so the text that it adds may
            hold special tokens.

    Raises:
        ZooError: If the input is malformed, or the template rejects it, cannot render it or exceeds a limit.
    """
    template = ChatTemplate(tokenizer, tools=tools, template_kwargs=template_kwargs, prepare_messages=prepare_messages)
    escaped_text = template.render_messages(
        template.escape_messages(messages), add_generation_prompt=add_generation_prompt
    )
    return template.encode(escaped_text)


class ChatTemplate:
    """A tokenizer's chat template, bound to tools and variables.

    Rendering works on escaped text. Input that could become part of a special token is replaced by a random marker
    before the template sees it, so every special token in the escaped output is the template's own.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        prepare_messages: MessagePreparer | None = None,
    ) -> None:
        if tokenizer.chat_template is None:
            raise ZooError("the tokenizer has no chat template.")
        self.tokenizer = tokenizer
        self.prepare_messages = prepare_messages
        self.source = tokenizer.chat_template
        self.special_token_pattern, self._escape_pattern = _compile_patterns(
            self.source, tuple(tokenizer.special_tokens)
        )
        self._marker = f"~{secrets.randbelow(10**15):015d}"

        template_kwargs = template_kwargs or {}
        if reserved := sorted(template_kwargs.keys() & (RESERVED_VARIABLES | tokenizer.template_tokens.keys())):
            raise ZooError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
        tools = validate_tools(tools)
        if tools and "tools" not in self.source:
            raise ZooError("the model's chat template does not support tools.")
        self._variables = {"documents": None, **tokenizer.template_tokens}
        self._variables |= self._escape_value({**template_kwargs, "tools": tools})

    def escape_messages(self, messages: str | Sequence[Mapping[str, Any]]) -> list[Message]:
        """Return validated and escaped copies of `messages`, for `render`."""
        escaped_messages = self._escape_value(validate_messages(messages))
        for message in escaped_messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]  # templates read one key or the other
            for tool_call in message.get("tool_calls", ()):
                tool_call["function"]["arguments"] = _ToolArguments(tool_call["function"]["arguments"])
        if self.prepare_messages is not None:
            escaped_messages = self.prepare_messages(escaped_messages)
        if "tool_calls" not in self.source and any(message.get("tool_calls") for message in escaped_messages):
            raise ZooError("the model's chat template cannot render tool calls.")
        return escaped_messages

    def render_messages(self, escaped_messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        """Return the escaped text of a chat."""
        variables = self._variables | {"messages": escaped_messages, "add_generation_prompt": add_generation_prompt}
        try:
            return render_template(self.source, variables)
        except Exception as error:  # a template can raise anything
            raise ZooError(
                f"the model's chat template failed: {self.unescape_text(describe_exception(error))}"
            ) from error

    def unescape_text(self, escaped_text: str) -> str:
        """Return `escaped_text` with each marker replaced by the input that it stands for."""
        first_piece, *marked_pieces = escaped_text.split(self._marker)
        pieces = [first_piece]
        for piece in marked_pieces:
            encoded_input, _, following_text = piece.partition("~")
            pieces += [bytes.fromhex(encoded_input).decode(), following_text]
        return "".join(pieces)

    def encode(self, escaped_text: str) -> list[int]:
        """Return the token ids of `escaped_text`, in which only the template's special tokens are special."""
        special_tokens = self.tokenizer.special_tokens
        pieces = self.special_token_pattern.split(escaped_text)  # special tokens are at the odd indices
        token_ids = self.tokenizer.encode_piece(self.unescape_text(escaped_text))
        special_ids = set(special_tokens.values())
        expected_special_ids = [special_tokens[token] for token in pieces[1::2]]
        if [token_id for token_id in token_ids if token_id in special_ids] == expected_special_ids:
            return token_ids
        segments = [
            special_tokens[piece] if index % 2 else self.unescape_text(piece) for index, piece in enumerate(pieces)
        ]
        return self.tokenizer.encode_segments(segments)

    def _escape_value(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING_DEPTH:
            raise ZooError(f"a message or tool exceeds the limit of {MAX_NESTING_DEPTH} levels of nesting.")
        if isinstance(value, str):
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise ZooError(f"the text {value!r:.60} is not valid Unicode.")
            return self._escape_pattern.sub(lambda match: f"{self._marker}{match[0].encode().hex()}~", value)
        if isinstance(value, Mapping):
            return {self._escape_value(key): self._escape_value(member, depth + 1) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape_value(member, depth + 1) for member in value]
        if value is None or isinstance(value, int | float):
            return value
        raise ZooError(f"a chat template accepts only JSON values, got {value!r:.60}.")


class _ToolArguments(dict[str, Any]):
    """Most templates expect arguments as an object. Those that append them to a string get JSON text."""

    def __radd__(self, prefix: str) -> str:
        return prefix + json.dumps(self, ensure_ascii=False)


@lru_cache(maxsize=16)
def _compile_patterns(template: str, special_tokens: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for special tokens, and one for the input to escape.

    A template can assemble a special token by joining or editing harmless strings, so the punctuation that starts one
    is escaped wherever it occurs. The exception is an ordinary tag that the template may search for.
    """
    special_token_pattern = _join_alternatives(special_tokens)
    ordinary_tags = set(TAG_PATTERN.findall(template)) - set(special_tokens)
    first_characters = {token[0] for token in special_tokens if re.match(r"[^\w\s]", token)}
    punctuation_pattern = (
        f"(?!{_join_alternatives(list(ordinary_tags))})(?:{_join_alternatives(list(first_characters))})"
    )
    return re.compile(f"({special_token_pattern})"), re.compile(f"{special_token_pattern}|{punctuation_pattern}")


def _join_alternatives(literals: Sequence[str]) -> str:
    longest_first = sorted(literals, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
