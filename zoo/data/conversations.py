"""Converts the messages of ShareGPT, OpenAI and TRL datasets to the one form that chat templates receive."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.data.rows import convert_number_to_text
from zoo.errors import ZooError, add_error_context
from zoo.generation.chat_messages import Message, validate_messages

ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
TOOL_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT: the value is the call as JSON


def convert_messages(raw_messages: Sequence[Any]) -> list[Message]:
    """Return validated messages, in which every tool call and tool result has an id."""
    converted_messages = []
    for message_number, raw_message in enumerate(raw_messages, 1):
        with add_error_context(f"message {message_number}"):
            converted_messages.append(_convert_message(raw_message))
    messages = validate_messages(converted_messages)
    _assign_tool_call_ids(messages)
    return messages


def is_trained_answer(message: Message) -> bool:
    """Return whether `message` is from the assistant, and not marked as context with `"weight": 0`."""
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _convert_message(raw_message: Any) -> Any:
    if not isinstance(raw_message, Mapping):
        return raw_message
    renamed_keys = {"from": "role", "value": "content"} if "role" not in raw_message else {}
    message = {renamed_keys.get(key, key): value for key, value in raw_message.items() if value is not None}
    if message.get("weight", 1) not in (0, 1):
        raise ZooError(f'"weight" must be 0 or 1, got {message["weight"]!r:.60}.')
    if "content" in message:
        message["content"] = convert_number_to_text(message["content"])
    if isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = ROLE_ALIASES.get(role, role)
    if message.get("role") in TOOL_CALL_ROLES:
        message |= {"role": "assistant", "content": "", "tool_calls": _parse_tool_calls(message.get("content"))}
    elif "function_call" in message:  # OpenAI's earlier API
        message["tool_calls"] = [message.pop("function_call")]
    return message


def _parse_tool_calls(value: Any) -> list[Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ZooError(f'a function call must be JSON with "name" and "arguments": {error}.') from None
    return value if isinstance(value, list) else [value]


def _assign_tool_call_ids(messages: list[Message]) -> None:
    """Number the calls that have no id, and match results to calls in order. Some templates require 9 characters."""
    call_count = 0
    unanswered_ids = deque[str]()
    for message in messages:
        if message["role"] == "assistant":
            unanswered_ids.clear()
        for tool_call in message.get("tool_calls", ()):
            call_count += 1
            unanswered_ids.append(tool_call.setdefault("id", f"call{call_count:05d}"))
        if message["role"] == "tool" and unanswered_ids:
            message.setdefault("tool_call_id", unanswered_ids.popleft())
