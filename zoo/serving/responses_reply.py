"""The response of `/v1/responses`."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from zoo.generation.request import Request
from zoo.generation.response_parser import Delta
from zoo.interfaces.tool_parser import ToolCall
from zoo.serving.api_error import APIError
from zoo.serving.reply import JSONObject, Reply, format_event
from zoo.serving.responses_protocol import ResponsesRequest

INCOMPLETE_REASONS = {
    "length": "max_output_tokens",
    "context": "max_output_tokens",
    "blocked": "content_filter",
    "redacted": "content_filter",
}


@dataclass(frozen=True)
class TextItemFormat:
    """The names and constant fields that distinguish a reasoning item from a message."""

    id_prefix: str
    item_fields: JSONObject
    part_type: str
    part_fields: JSONObject
    event_fields: JSONObject


MESSAGE_FORMAT = TextItemFormat(
    "msg", {"type": "message", "role": "assistant"}, "output_text", {"annotations": []}, {"logprobs": []}
)
REASONING_FORMAT = TextItemFormat("rs", {"type": "reasoning", "summary": []}, "reasoning_text", {}, {})


class ResponsesReply(Reply):
    """Groups consecutive deltas into output items. The whole response is the state after the last event."""

    def __init__(self, model_name: str, request: Request, body: ResponsesRequest) -> None:
        super().__init__(model_name, [request])
        self._body = body
        self._output = request.outputs[0]
        self._response_id = _create_id("resp")
        self._sequence_numbers = count()
        self._is_started = False
        self._sent_delta_count = 0
        self._items: list[JSONObject] = []
        self._open_format: TextItemFormat | None = None  # of the last item, while its text is still growing
        self._open_chunks: list[str] = []

    def build_body(self) -> JSONObject:
        """Return the response object, once the request is done."""
        for _ in self.iterate_new_events():
            pass
        for _ in self._close_text_item(self._get_final_status()):
            pass
        return self._build_response(self._get_final_status())

    def iterate_new_events(self) -> Iterator[str]:
        """Yield the events that open, extend and close output items."""
        if not self._is_started:
            self._is_started = True
            yield self._format_event("created", response=self._build_response("in_progress"))
            yield self._format_event("in_progress", response=self._build_response("in_progress"))
        for delta in self._output.deltas[self._sent_delta_count :]:
            self._sent_delta_count += 1
            yield from self._add_call(delta.tool_call) if delta.tool_call else self._add_text(delta)

    def iterate_final_events(self) -> Iterator[str]:
        """Close the last item, and yield the event with the whole response."""
        status = self._get_final_status()
        yield from self._close_text_item(status)
        yield self._format_event(status, response=self._build_response(status))

    def format_error_event(self, error: APIError) -> str:
        """Return the event that ends a failed stream."""
        details = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": str(error)}
        return self._format_event("failed", response=self._build_response("failed") | {"error": details})

    def _add_text(self, delta: Delta) -> Iterator[str]:
        item_format = REASONING_FORMAT if delta.reasoning else MESSAGE_FORMAT
        if item_format is not self._open_format:
            yield from self._close_text_item("completed")
            self._open_format = item_format
            yield self._open_item({"id": _create_id(item_format.id_prefix), **item_format.item_fields, "content": []})
            yield self._format_part_event("content_part.added", part=_build_part(item_format, ""))
        text = delta.reasoning or delta.content
        self._open_chunks.append(text)
        yield self._format_part_event(f"{item_format.part_type}.delta", delta=text, **item_format.event_fields)

    def _close_text_item(self, status: str) -> Iterator[str]:
        item_format, self._open_format = self._open_format, None
        if item_format is None:
            return
        text = "".join(self._open_chunks)
        self._open_chunks.clear()
        part = _build_part(item_format, text)
        yield self._format_part_event(f"{item_format.part_type}.done", text=text, **item_format.event_fields)
        yield self._format_part_event("content_part.done", part=part)
        yield self._close_item({"content": [part], "status": status})

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        yield from self._close_text_item("completed")
        arguments = call.to_dict()["function"]["arguments"]
        item = {"id": _create_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        yield self._open_item(item)
        yield self._format_item_event("function_call_arguments.delta", delta=arguments)
        yield self._format_item_event("function_call_arguments.done", arguments=arguments, name=call.name)
        yield self._close_item({"arguments": arguments, "status": "completed"})

    def _open_item(self, item: JSONObject) -> str:
        self._items.append(item | {"status": "in_progress"})
        return self._format_event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close_item(self, final_fields: JSONObject) -> str:
        self._items[-1] |= final_fields
        return self._format_event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _format_part_event(self, name: str, /, **fields: object) -> str:
        return self._format_item_event(name, content_index=0, **fields)

    def _format_item_event(self, name: str, /, **fields: object) -> str:
        return self._format_event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _format_event(self, name: str, /, **fields: object) -> str:
        event_type = f"response.{name}"
        return format_event({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}, event_type)

    def _get_final_status(self) -> str:
        return "incomplete" if self._output.finish_reason in INCOMPLETE_REASONS else "completed"

    def _build_response(self, status: str) -> JSONObject:
        body = self._body
        incomplete_reason = INCOMPLETE_REASONS.get(self._output.finish_reason or "")
        return {
            "id": self._response_id,
            "object": "response",
            "created_at": self.created_time,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": incomplete_reason} if status == "incomplete" else None,
            "output": self._items,
            "usage": None if status == "in_progress" else self._build_usage(),
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }

    def _build_usage(self) -> JSONObject:
        input_tokens = self.count_prompt_tokens()
        output_tokens = self.count_completion_tokens()
        deltas = zip(self._output.deltas, self._output.delta_token_counts, strict=False)
        reasoning_tokens = max((token_count for delta, token_count in deltas if delta.reasoning), default=0)
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},  # prefix caching is not reported
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        }


def _build_part(item_format: TextItemFormat, text: str) -> JSONObject:
    return {"type": item_format.part_type, "text": text, **item_format.part_fields}


def _create_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
