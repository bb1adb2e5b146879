"""The base class of the formats in which the server returns generated output."""

import json
import time
from collections.abc import Iterator
from typing import Any

from zoo.generation.request import Request
from zoo.serving.api_error import APIError

JSONObject = dict[str, Any]


class Reply:
    """Formats the outputs of `requests`, as one JSON body or as server-sent events, while the engine extends them."""

    def __init__(self, model_name: str, requests: list[Request]) -> None:
        self.model_name = model_name
        self.requests = requests
        self.created_time = int(time.time())

    def count_prompt_tokens(self) -> int:
        """Return the number of tokens in all prompts."""
        return sum(len(request.source_ids or request.prompt_ids) for request in self.requests)

    def count_completion_tokens(self) -> int:
        """Return the number of tokens that have been generated."""
        return sum(len(output.token_ids) for request in self.requests for output in request.outputs)

    def build_body(self) -> JSONObject:
        """Return the response body, once all requests are done."""
        raise NotImplementedError

    def iterate_new_events(self) -> Iterator[str]:
        """Yield the events for the output that was generated since the previous call."""
        raise NotImplementedError

    def iterate_final_events(self) -> Iterator[str]:
        """Yield the events that end a successful stream."""
        raise NotImplementedError

    def format_error_event(self, error: APIError) -> str:
        """Return the event that ends a failed stream."""
        raise NotImplementedError


def format_event(data: JSONObject, event_type: str | None = None) -> str:
    """Return a server-sent event with `data` as JSON."""
    type_line = f"event: {event_type}\n" if event_type else ""
    return f"{type_line}data: {json.dumps(data)}\n\n"
