"""A model on the server: converts request bodies to engine requests, under the server's defaults and limits."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError
from zoo.generation.chat_config import ChatConfig, ToolOptions
from zoo.generation.chat_messages import validate_messages
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.request import Request
from zoo.serving.api_error import create_parameter_error
from zoo.serving.choices_reply import ChatCompletionReply, CompletionReply
from zoo.serving.protocol import ChatCompletionRequest, CompletionRequest, ConversationRequest
from zoo.serving.responses_protocol import ResponsesRequest
from zoo.serving.responses_reply import ResponsesReply
from zoo.serving.worker import Worker

PER_REQUEST_KEYWORDS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})


class ServedModel:
    """The model of `worker`, served as `name`, with `defaults` as keywords of `chat` for every request.

    Raises:
        ZooError: If `defaults` are invalid for the model.
    """

    def __init__(self, name: str, worker: Worker, defaults: Mapping[str, Any]) -> None:
        if request_keywords := sorted(defaults.keys() & PER_REQUEST_KEYWORDS):
            raise ZooError(f"{request_keywords[0]}: cannot be a server default, because each request sets it.")
        self.name = name
        self.worker = worker
        self.model = worker.model
        self._chat_defaults = {key: defaults[key] for key in defaults if key in ToolOptions.__optional_keys__}
        self._generation_defaults = {key: defaults[key] for key in defaults if key not in self._chat_defaults}
        self._has_guards = bool(GenerationConfig(self.model, self._generation_defaults).guards)
        if self.model.tokenizer.chat_template is not None:
            ChatConfig(self.model, defaults)
        self._token_bytes = self.model.tokenizer.token_bytes()

    def describe_model(self) -> dict[str, Any]:
        """Return this model's entry in `GET /v1/models`."""
        return {
            "id": self.name,
            "object": "model",
            "created": 0,
            "owned_by": "gpt-zoo",
            "context_length": self.worker.context_length,
            "chat": self.model.tokenizer.chat_template is not None,
            "logprobs": not self._has_guards,
        }

    def prepare_completion(self, body: CompletionRequest) -> CompletionReply:
        """Return the reply to `body`, with validated requests that have not yet run."""
        config = GenerationConfig(self.model, self._merge_keywords(body))
        prompts = body.list_prompts()
        requests = [self._apply_limits(Request(config, prompt)) for prompt in prompts]
        echoed_prompts = {}
        if body.echo:
            texts = [prompt if isinstance(prompt, str) else self.model.tokenizer.decode(prompt) for prompt in prompts]
            echoed_prompts = dict(zip(requests, texts, strict=True))
        return CompletionReply(self.name, requests, body, self._token_bytes, echoed_prompts)

    def prepare_chat_completion(self, body: ChatCompletionRequest) -> ChatCompletionReply:
        """Return the reply to `body`, with a validated request that has not yet run."""
        return ChatCompletionReply(self.name, [self._create_chat_request(body)], body, self._token_bytes)

    def prepare_response(self, body: ResponsesRequest) -> ResponsesReply:
        """Return the reply to `body`, with a validated request that has not yet run."""
        return ResponsesReply(self.name, self._create_chat_request(body), body)

    def _merge_keywords(self, body: CompletionRequest | ConversationRequest) -> dict[str, Any]:
        all_defaults = self.model.variant.generation | self._generation_defaults
        return self._generation_defaults | body.build_keywords(all_defaults)

    def _create_chat_request(self, body: ConversationRequest) -> Request:
        max_tokens = body.get_max_tokens()
        keywords = self._chat_defaults | self._merge_keywords(body)
        keywords |= body.build_chat_keywords(self._chat_defaults, self.model.tokenizer.chat_template or "")
        keywords["max_new_tokens"] = self.worker.context_length if max_tokens is None else max_tokens
        config = ChatConfig(self.model, keywords)
        messages, guard_result = config.apply_guards(validate_messages(body.list_messages()))
        return self._apply_limits(config.create_request(config.encode_messages(messages), guard_result))

    def _apply_limits(self, request: Request) -> Request:
        if request.config.guards and request.config.options.logprobs is not None:
            raise create_parameter_error("logprobs", "they would reveal the text that this server's guards remove.")
        request.apply_context_limit(self.worker.context_length)
        return request
