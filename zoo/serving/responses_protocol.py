"""The request body of the Responses API, and its conversion to chat messages."""

from collections.abc import Mapping
from typing import Any, Literal

from zoo.serving.api_error import create_parameter_error
from zoo.serving.protocol import ConversationRequest, Keywords, TokenCount, build_format_keywords
from zoo.serving.request_body import RequestBody

Item = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")


class TextOptions(RequestBody):
    """The `text` parameter."""

    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(RequestBody):
    """The `reasoning` parameter. Reasoning is returned in full, and never summarized."""

    effort: str | None = None
    summary: Literal["auto"] | None = None


class ResponsesRequest(ConversationRequest):
    """The body of `POST /v1/responses`. Nothing is stored, so `input` must hold the whole conversation."""

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    previous_response_id: str | None = None
    # Accepted only with the value at which they have no effect.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    include: list[Literal["reasoning.encrypted_content"]] = []

    def list_messages(self) -> list[Item]:
        """Return `instructions` and `input` as chat messages. Consecutive items of the assistant form one message."""
        if self.previous_response_id is not None:
            raise create_parameter_error(
                "previous_response_id", "this server stores no responses. Send the whole conversation as input."
            )
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages: list[Item] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in items:
            message = _convert_item(item)
            if messages and _can_merge(messages[-1], message):
                messages[-1] = _merge_messages(messages[-1], message)
            else:
                messages.append(message)
        return messages

    def get_max_tokens(self) -> int | None:
        """Return `max_output_tokens`."""
        return self.max_output_tokens

    def get_reasoning_effort(self) -> str | None:
        """Return `reasoning.effort`."""
        return self.reasoning.effort

    def build_keywords(self, defaults: Mapping[str, Any]) -> Keywords:
        """Add the JSON Schema of `text.format`."""
        text_format = self.text.format or {"type": "text"}
        format_keywords = build_format_keywords("text", text_format.get("type"), text_format.get("schema"))
        return super().build_keywords(defaults) | format_keywords | {"n": 1, "logprobs": None}


def _convert_item(item: Item) -> Item:
    match item.get("type") or "message":
        case "message":
            role = "system" if item.get("role") in SYSTEM_ROLES else item.get("role")
            return {"role": role, "content": _join_text(item.get("content"))}
        case "reasoning":
            return {"role": "assistant", "content": "", "reasoning_content": _join_text(item.get("content") or "")}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": _join_text(item.get("output"))}
        case item_type:
            raise create_parameter_error("input", f"items of the type {item_type!r:.60} are not supported.")


def _join_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise create_parameter_error("input", f"content must be text or a list of text parts, got {content!r:.60}.")


def _can_merge(previous: Item, message: Item) -> bool:
    if previous["role"] != message["role"]:
        return False
    if message["role"] == "system":  # many templates allow only one
        return True
    starts_new_answer = "reasoning_content" in message or bool(previous["content"] and message["content"])
    return message["role"] == "assistant" and not starts_new_answer


def _merge_messages(previous: Item, message: Item) -> Item:
    content = "\n\n".join(filter(None, [previous["content"], message["content"]]))
    tool_calls = [*previous.get("tool_calls", []), *message.get("tool_calls", [])]
    return previous | {"content": content, "tool_calls": tool_calls}
