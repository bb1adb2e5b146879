"""The responses of `/v1/completions` and `/v1/chat/completions`."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from zoo.generation.completion import Logprob
from zoo.generation.output import SequenceOutput
from zoo.generation.request import Request
from zoo.generation.response_parser import Delta
from zoo.serving.api_error import APIError
from zoo.serving.logprobs import LogprobFormatter, TextOffsets
from zoo.serving.protocol import ChoicesRequest
from zoo.serving.reply import JSONObject, Reply, format_event

FINISH_REASONS = {"context": "length", "blocked": "content_filter", "redacted": "content_filter"}


@dataclass
class Choice:
    """One output, and how much of it has been sent."""

    index: int
    request: Request
    output: SequenceOutput
    sent_delta_count: int = 0
    sent_token_count: int = 0
    sent_call_count: int = 0
    is_started: bool = False
    is_finished: bool = False


class ChoicesReply(Reply):
    """A response with one entry of `choices` per output. A subclass formats an entry's content."""

    id_prefix: ClassVar[str]
    body_type: ClassVar[str]
    chunk_type: ClassVar[str]

    def __init__(
        self, model_name: str, requests: list[Request], body: ChoicesRequest, token_bytes: list[bytes]
    ) -> None:
        super().__init__(model_name, requests)
        self._body = body
        self._formatter = LogprobFormatter(token_bytes, includes_ids=body.return_token_ids)
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": self.created_time, "model": model_name}
        outputs = [(request, output) for request in requests for output in request.outputs]
        self._choices = [Choice(index, request, output) for index, (request, output) in enumerate(outputs)]

    def build_body(self) -> JSONObject:
        """Return the response body, once all requests are done."""
        choices = [
            self._advance_choice(choice, len(choice.output.deltas), is_last=True)
            for choice in self._choices
            if choice.output in choice.request.outputs  # a constrained beam search can return fewer than `n`
        ]
        return self._header | {"object": self.body_type, "choices": choices, "usage": self._build_usage()}

    def iterate_new_events(self) -> Iterator[str]:
        """Yield one chunk per new delta, and one per output that has finished."""
        for choice in self._choices:
            if choice.is_finished or not choice.request.prompt_is_scored:
                continue
            is_finished = choice.output.finish_reason is not None  # read before the deltas, as the engine keeps running
            for delta_count in range(choice.sent_delta_count + 1, len(choice.output.deltas) + 1):
                yield format_event(self._build_chunk([self._advance_choice(choice, delta_count, is_last=False)]))
            if is_finished:
                yield format_event(
                    self._build_chunk([self._advance_choice(choice, choice.sent_delta_count, is_last=True)])
                )

    def iterate_final_events(self) -> Iterator[str]:
        """Yield the usage, if it was requested, and the end marker."""
        if self._body.stream_options.include_usage:
            yield format_event(self._build_chunk([]) | {"usage": self._build_usage()})
        yield "data: [DONE]\n\n"

    def format_error_event(self, error: APIError) -> str:
        """Return the event that ends a failed stream."""
        return format_event(error.body)

    def _format_content(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob] | None) -> JSONObject:
        raise NotImplementedError

    def _build_chunk(self, choices: list[JSONObject]) -> JSONObject:
        return self._header | {"object": self.chunk_type, "choices": choices}

    def _build_usage(self) -> JSONObject:
        prompt_tokens = self.count_prompt_tokens()
        completion_tokens = self.count_completion_tokens()
        total_tokens = prompt_tokens + completion_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}

    def _advance_choice(self, choice: Choice, delta_count: int, is_last: bool) -> JSONObject:
        """Return the entry of `choices` for the unsent part of the first `delta_count` deltas, and mark it as sent."""
        output = choice.output
        token_count = len(output.token_ids) if is_last else output.delta_token_counts[delta_count - 1]
        logprobs = None
        if choice.request.config.options.logprobs is not None:
            logprobs = output.logprobs[choice.sent_token_count : token_count]
        content = self._format_content(choice, output.deltas[choice.sent_delta_count : delta_count], logprobs)
        choice.sent_delta_count = delta_count
        choice.sent_token_count = token_count
        choice.is_started = True
        choice.is_finished = is_last
        finish_reason = FINISH_REASONS.get(output.finish_reason or "", output.finish_reason) if is_last else None
        return {"index": choice.index, **content, "finish_reason": finish_reason}


class CompletionReply(ChoicesReply):
    """The response of `/v1/completions`. `echoed_prompts` has the text to put before each request's outputs, if any."""

    id_prefix = "cmpl"
    body_type = "text_completion"
    chunk_type = "text_completion"

    def __init__(
        self,
        model_name: str,
        requests: list[Request],
        body: ChoicesRequest,
        token_bytes: list[bytes],
        echoed_prompts: dict[Request, str],
    ) -> None:
        super().__init__(model_name, requests, body, token_bytes)
        self._echoed_prompts = echoed_prompts
        self._text_offsets: dict[int, TextOffsets] = {}

    def _format_content(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob] | None) -> JSONObject:
        request = choice.request
        echoed_prompt = None if choice.is_started else self._echoed_prompts.get(request)
        text = (echoed_prompt or "") + "".join(delta.content for delta in deltas)
        if logprobs is None:
            return {"text": text, "logprobs": None}

        if not choice.is_started:
            self._text_offsets[choice.index] = TextOffsets(request, echoed_prompt or "")
        text_offsets = self._text_offsets[choice.index]
        offsets = text_offsets.add_output_tokens([entry.token_id for entry in logprobs])
        if echoed_prompt is None:
            return {"text": text, "logprobs": self._formatter.format_columns(logprobs, offsets)}
        columns = self._formatter.format_columns(
            [*request.prompt_logprobs, *logprobs],
            [*text_offsets.list_prompt_offsets(), *offsets],
            first_token_id=request.prompt_ids[0],
        )
        return {"text": text, "logprobs": columns}


class ChatCompletionReply(ChoicesReply):
    """The response of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    body_type = "chat.completion"
    chunk_type = "chat.completion.chunk"

    def _format_content(self, choice: Choice, deltas: list[Delta], logprobs: list[Logprob] | None) -> JSONObject:
        message: JSONObject = {} if choice.is_started else {"role": "assistant"}
        message["content"] = "".join(delta.content for delta in deltas)
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning_content"] = reasoning
        tool_calls = [delta.tool_call.to_dict() for delta in deltas if delta.tool_call is not None]
        if tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = tool_calls
        if self._body.stream:
            for call in tool_calls:
                call["index"] = choice.sent_call_count
                choice.sent_call_count += 1

        formatted_logprobs = None
        if logprobs is not None:
            end_tokens = choice.request.config.end_tokens
            entries = [entry for entry in logprobs if entry.token_id not in end_tokens]
            formatted_logprobs = {"content": self._formatter.format_entries(entries)}
        return {"delta" if self._body.stream else "message": message, "logprobs": formatted_logprobs}
