"""The server's routes."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request as HTTPRequest
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from zoo.generation.request import validate_text, validate_token_ids
from zoo.serving.api_error import APIError, convert_to_api_error
from zoo.serving.auth import check_api_key, check_origin
from zoo.serving.execution import stream_events, wait_for_body
from zoo.serving.metrics import Metrics
from zoo.serving.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from zoo.serving.reply import JSONObject, Reply
from zoo.serving.responses_protocol import ResponsesRequest
from zoo.serving.served_model import ServedModel

PLAYGROUND_DIRECTORY = Path(__file__).with_name("playground")
ASSET_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)

type Handler = Callable[[HTTPRequest], Awaitable[Response | JSONObject]]


class Server:
    """Builds the ASGI application `app` for `models`, which are keyed by the names that clients use."""

    def __init__(self, models: Mapping[str, ServedModel], api_key: str | None) -> None:
        self._models = models
        self._api_key = api_key
        self._metrics = Metrics({name: served.worker for name, served in models.items()})
        routes = [
            self._create_route("GET", "/", self.get_playground, requires_key=False),
            self._create_route("GET", "/playground/{file_name}", self.get_playground_asset, requires_key=False),
            self._create_route("GET", "/health", self.get_health, requires_key=False),
            self._create_route("GET", "/metrics", self.get_metrics),
            self._create_route("GET", "/tokenizer_info", self.get_tokenizer_info),
            self._create_route("GET", "/v1/models", self.list_models),
            self._create_route("GET", "/v1/models/{name:path}", self.get_model),
            self._create_route("POST", "/v1/completions", self.create_completion),
            self._create_route("POST", "/v1/chat/completions", self.create_chat_completion),
            self._create_route("POST", "/v1/responses", self.create_response),
            self._create_route("POST", "/tokenize", self.tokenize_prompt),
            self._create_route("POST", "/detokenize", self.detokenize_tokens),
        ]
        handlers = {HTTPException: _handle_routing_error}
        self.app = Starlette(routes=routes, lifespan=self._run_workers, exception_handlers=handlers)

    async def get_playground(self, request: HTTPRequest) -> Response:
        """Return the playground's page, which is told whether to ask for an API key."""
        page = (PLAYGROUND_DIRECTORY / "index.html").read_text(encoding="utf-8")
        if self._api_key:
            page = page.replace("<body>", "<body data-requires-key>")
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    async def get_playground_asset(self, request: HTTPRequest) -> Response:
        """Return one of the playground's style sheets or scripts."""
        for path in PLAYGROUND_DIRECTORY.iterdir():
            if path.name == request.path_params["file_name"] and path.suffix in ASSET_MEDIA_TYPES:
                return Response(path.read_bytes(), media_type=ASSET_MEDIA_TYPES[path.suffix])
        raise APIError(404, "Not Found")

    async def get_health(self, request: HTTPRequest) -> JSONObject:
        """Report that the server is running."""
        return {"status": "ok"}

    async def get_metrics(self, request: HTTPRequest) -> Response:
        """Return the metrics in Prometheus' text format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self, request: HTTPRequest) -> JSONObject:
        """Describe every model."""
        return {"object": "list", "data": [served.describe_model() for served in self._models.values()]}

    async def get_model(self, request: HTTPRequest) -> JSONObject:
        """Describe one model."""
        return self._find_model(request.path_params["name"]).describe_model()

    async def get_tokenizer_info(self, request: HTTPRequest) -> JSONObject:
        """Return a tokenizer's special tokens, chat template and size, as lm-eval expects them."""
        tokenizer = self._find_model(request.query_params.get("model")).model.tokenizer
        return {
            "eos_token": tokenizer.decode(tokenizer.end_ids[:1]) or None,
            "bos_token": None,
            "pad_token": None,
            **tokenizer.template_tokens,
            "chat_template": tokenizer.chat_template,
            "vocab_size": tokenizer.vocab_size,
        }

    async def tokenize_prompt(self, request: HTTPRequest) -> JSONObject:
        """Convert text to token ids."""
        body = await TokenizeRequest.read_from(request)
        tokenizer = self._find_model(body.model).model.tokenizer
        encode_text = tokenizer.encode if body.add_special_tokens else tokenizer.encode_piece
        token_ids = await run_in_threadpool(encode_text, validate_text(body.prompt))
        return {"tokens": token_ids, "count": len(token_ids)}

    async def detokenize_tokens(self, request: HTTPRequest) -> JSONObject:
        """Convert token ids to text."""
        body = await DetokenizeRequest.read_from(request)
        tokenizer = self._find_model(body.model).model.tokenizer
        token_ids = await run_in_threadpool(validate_token_ids, body.tokens, tokenizer.vocab_size)
        return {"prompt": await run_in_threadpool(tokenizer.decode, token_ids)}

    async def create_completion(self, request: HTTPRequest) -> Response | JSONObject:
        """Continue one or more prompts."""
        body = await CompletionRequest.read_from(request)
        sequence_count = len(body.list_prompts()) * body.n
        return await self._generate_reply(request, body, sequence_count, ServedModel.prepare_completion)

    async def create_chat_completion(self, request: HTTPRequest) -> Response | JSONObject:
        """Answer a conversation, in the format of the Chat Completions API."""
        body = await ChatCompletionRequest.read_from(request)
        return await self._generate_reply(request, body, body.n, ServedModel.prepare_chat_completion)

    async def create_response(self, request: HTTPRequest) -> Response | JSONObject:
        """Answer a conversation, in the format of the Responses API."""
        body = await ResponsesRequest.read_from(request)
        return await self._generate_reply(request, body, 1, ServedModel.prepare_response)

    async def _generate_reply[Body: GenerationRequest](
        self, request: HTTPRequest, body: Body, sequence_count: int, prepare_reply: Callable[[ServedModel, Body], Reply]
    ) -> Response | JSONObject:
        served = self._find_model(body.model)
        served.worker.check_capacity(sequence_count)
        reply = await run_in_threadpool(
            prepare_reply, served, body
        )  # templates and grammars would block the event loop
        served.worker.check_capacity(sequence_count)
        if not body.stream:
            return await wait_for_body(request, served.worker, reply, self._metrics)
        events = stream_events(served.worker, reply, self._metrics)
        return StreamingResponse(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})

    def _find_model(self, name: str | None) -> ServedModel:
        """Return the model `name`, or the first. The name is only a key, so it cannot open a path or a hub id."""
        name = name or next(iter(self._models))
        if name not in self._models:
            message = f"that model is not served here. Served: {', '.join(self._models)}."
            raise APIError(404, message, code="model_not_found", param="model")
        return self._models[name]

    def _create_route(self, method: str, path: str, handler: Handler, requires_key: bool = True) -> Route:
        """Return a route that authorizes the request, converts errors to responses and counts the result."""

        async def handle_request(request: HTTPRequest) -> Response:
            try:
                check_origin(request, has_api_key=bool(self._api_key))
                if requires_key:
                    check_api_key(request, self._api_key)
                result = await handler(request)
                response = result if isinstance(result, Response) else _create_json_response(result)
            except Exception as error:
                api_error = convert_to_api_error(error)
                response = _create_json_response(api_error.body, api_error.status)
            self._metrics.requests.labels(path, response.status_code).inc()
            return response

        return Route(path, handle_request, methods=[method])

    @asynccontextmanager
    async def _run_workers(self, app: Starlette) -> AsyncIterator[None]:
        for served in self._models.values():
            served.worker.start_thread()
        yield
        for served in self._models.values():
            served.worker.stop_thread()


def _create_json_response(body: JSONObject, status: int = 200) -> Response:
    # ASCII escapes, because a body can quote a lone surrogate from the request, which UTF-8 cannot encode.
    return Response(json.dumps(body), status, media_type="application/json")


def _handle_routing_error(request: HTTPRequest, error: Any) -> Response:
    return _create_json_response(APIError(error.status_code, error.detail).body, error.status_code)
