"""Validates chat messages and tool definitions, and converts them to the one form that chat templates receive."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from zoo.errors import ZooError, add_error_context
from zoo.generation.request import validate_text

Message = dict[str, Any]
Tool = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def validate_messages(messages: str | Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return normalized copies of `messages`. A string is one message from the user.

    In the result, `content` is a string, the role `developer` is `system`, reasoning is under `reasoning_content`,
    and each of `tool_calls` has OpenAI's layout with `arguments` as a dict. Keys whose value is None are removed.

    Raises:
        ZooError: If a message is malformed, or has content other than text.
    """
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise ZooError('messages must be a list of at least one {"role": ..., "content": ...}.')
    validated = []
    for message_number, message in enumerate(messages, 1):
        with add_error_context(f"message {message_number}"):
            validated.append(_validate_message(message))
    return validated


def validate_tools(tools: Sequence[Mapping[str, Any]] | None) -> list[Tool] | None:
    """Return `tools` as `{"type": "function", "function": {...}}` dicts, or None if there are none.

    A bare function schema, which has `name` at its top level, is wrapped.

    Raises:
        ZooError: If `tools` is not a list of function definitions.
    """
    if tools is not None and not isinstance(tools, list | tuple):
        raise ZooError(f"tools must be a list of function definitions, got {tools!r:.60}.")
    validated = []
    for tool in tools or ():
        function = _get_function(tool, "a tool")
        if function is tool:
            function = {key: value for key, value in function.items() if key != "type"}
        validated.append({"type": "function", "function": dict(function)})
    return validated or None


def _validate_message(message: object) -> Message:
    if not isinstance(message, Mapping):
        raise ZooError(f'expected {{"role": ..., "content": ...}}, got {message!r:.60}.')
    validated = {key: value for key, value in message.items() if value is not None}
    role = validated.get("role")
    if not isinstance(role, str) or not re.fullmatch(r"[a-z_]+", role):
        raise ZooError(f'"role" must be a lowercase name such as "user", got {role!r:.60}.')
    if role == "developer":
        validated["role"] = "system"

    tool_calls = validated.pop("tool_calls", [])
    if not isinstance(tool_calls, list | tuple):
        raise ZooError(f'"tool_calls" must be a list, got {tool_calls!r:.60}.')
    if tool_calls and role != "assistant":
        raise ZooError(f'"tool_calls" requires the role "assistant", got "{role}".')
    if tool_calls:
        validated["tool_calls"] = [_validate_tool_call(tool_call) for tool_call in tool_calls]

    reasoning_values = [validated.pop(key, None) for key in REASONING_KEYS]
    if reasoning := next(filter(None, reasoning_values), None):
        validated["reasoning_content"] = _join_text_parts(reasoning, "reasoning_content")

    content = validated.get("content", "" if tool_calls or reasoning else None)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    validated["content"] = _join_text_parts(content, "content")
    return validated


def _join_text_parts(value: object, key: str) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping) for part in value):
        texts = [part.get("text") for part in value]
        if all(isinstance(text, str) for text in texts):
            value = "".join(texts)
    if not isinstance(value, str):
        raise ZooError(f'"{key}" must be text or a list of text parts, got {value!r:.60}.')
    return validate_text(value)


def _validate_tool_call(tool_call: Mapping[str, Any]) -> dict[str, Any]:
    function = _get_function(tool_call, "a tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ZooError(f'the "arguments" of {function["name"]} are not valid JSON: {error}.') from None
    if not isinstance(arguments, Mapping):
        raise ZooError(f'the "arguments" of {function["name"]} must be a JSON object, got {arguments!r:.60}.')
    validated = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    if tool_call.get("id") is not None:
        validated["id"] = tool_call["id"]
    return validated


def _get_function(entry: object, description: str) -> Mapping[str, Any]:
    """Return the `function` of a tool or tool call, or `entry` itself if it is not wrapped."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ZooError(f'{description} must be {{"function": {{"name": ...}}}}, got {entry!r:.60}.')
    return function
