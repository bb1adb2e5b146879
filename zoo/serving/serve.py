"""`zoo.serve` and `zoo.server_app`."""

import logging
import socket
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Unpack

import psutil
import torch
lazy from starlette.applications import Starlette

from zoo.errors import ZooError, import_optional
from zoo.generation.chat_config import ChatOptions
from zoo.inspection.cache_size import sum_cache_bytes
from zoo.inspection.decode_step import measure_decode_step
from zoo.pretrained.loading import ensure_model
from zoo.pretrained.model import Model
lazy from zoo.serving.app import Server
lazy from zoo.serving.auth import is_loopback
lazy from zoo.serving.served_model import ServedModel
lazy from zoo.serving.worker import Worker

ModelSource = Model | str | Path
Models = ModelSource | Iterable[ModelSource] | Mapping[str, ModelSource]

MAX_CONNECTIONS = 1024
LISTEN_BACKLOG = 2048
MIN_CONTEXT_LENGTH = 16
DEFAULT_CACHE_FRACTION = 0.25  # of the device's memory


class ServerOptions(ChatOptions, total=False):
    """The keywords of `server_app` other than `api_key`."""

    slots: int
    max_queue: int
    cache_gb: float | None


def server_app(
    models: Models,
    *,
    api_key: str | None = None,
    slots: int = 16,
    max_queue: int = 256,
    cache_gb: float | None = None,
    **defaults: Unpack[ChatOptions],
) -> Starlette:
    """Return an ASGI application that serves `models` over OpenAI's API.

    Args:
        models: One or more models or their names, or a mapping from the names that clients use to those.
        api_key: The bearer token that clients must send.
        slots: How many sequences of each model run at once.
        max_queue: How many further sequences of each model may wait.
        cache_gb: The KV cache's memory budget for all models together. The default is a quarter of the memory.
        **defaults: Keywords of `chat`, such as `guards` or `tool_parser`, for every request.

    Raises:
        ZooError: If a model cannot be loaded, a default is invalid, or the budget is too small.
    """
    for module_name in ("starlette", "prometheus_client"):
        import_optional(module_name, "serve")
    models_by_name = _load_models(models)
    served_models = {}
    for name, model in models_by_name.items():
        total_cache_bytes = cache_gb * 1e9 if cache_gb else DEFAULT_CACHE_FRACTION * _get_device_memory(model.device)
        context_length = _fit_context_length(model, slots, total_cache_bytes / len(models_by_name))
        worker = Worker(model, slot_count=slots, context_length=context_length, max_queue=max_queue)
        served_models[name] = ServedModel(name, worker, defaults)
    return Server(served_models, api_key).app


def serve(
    models: Models,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    api_key: str | None = None,
    **options: Unpack[ServerOptions],
) -> None:
    """Serve `models` until SIGTERM or Ctrl-C, and then finish the requests in progress.

    `server_app` describes `models`, `api_key` and `options`. A `port` of 0 selects a free one.

    Raises:
        ZooError: If `host` is not a loopback address and there is no `api_key`, or the address cannot be bound.
    """
    uvicorn = import_optional("uvicorn", "serve")
    if not api_key and not is_loopback(host):
        raise ZooError(f"to listen on {host or 'all addresses'}, which others can reach, set an API key (ZOO_API_KEY).")
    app = server_app(models, api_key=api_key, **options)
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ZooError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm would delay streamed tokens
    url_host = f"[{host}]" if is_ipv6 else host
    logging.getLogger("zoo").warning("Serving at http://%s:%d", url_host, listener.getsockname()[1])
    config = uvicorn.Config(app, log_level="warning", access_log=False, limit_concurrency=MAX_CONNECTIONS)
    uvicorn.Server(config).run([listener])


def _load_models(models: Models) -> dict[str, Model]:
    if isinstance(models, Mapping):
        models_by_name = {name: ensure_model(source) for name, source in models.items()}
    else:
        models_by_name = {}
        for source in [models] if isinstance(models, ModelSource) else models:
            model = ensure_model(source)
            name = _get_public_name(model)
            if name in models_by_name:
                raise ZooError(f'two models would be served as "{name}". Give each its own variant or directory name.')
            models_by_name[name] = model
    if not models_by_name:
        raise ZooError("models: at least one model is required.")
    return models_by_name


def _get_public_name(model: Model) -> str:
    """Return the variant's name, or the last component of a directory, so that clients do not learn the path."""
    path = Path(model.variant.name).expanduser()
    return path.resolve().name if path.is_dir() else model.variant.name


def _get_device_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def _fit_context_length(model: Model, slot_count: int, cache_bytes: float) -> int:
    """Return the longest context, up to the model's own, at which `slot_count` sequences fit in `cache_bytes`."""
    max_length = model.variant["context_length"]
    encoder = model.variant.stacks.get("encoder")
    max_source_length = encoder.settings["context_length"] if encoder else 0
    step = measure_decode_step(model, model.dtype)

    def compute_total_bytes(length: int) -> int:
        return slot_count * sum_cache_bytes(step, length, min(length, max_source_length), include_snapshots=True)

    context_length = bisect_right(range(1, max_length + 1), cache_bytes, key=compute_total_bytes)
    if context_length < min(max_length, MIN_CONTEXT_LENGTH):
        raise ZooError(
            f"the KV cache budget gives each of {slot_count} slots only {context_length} tokens. "
            "Increase cache_gb or decrease slots."
        )
    return context_length
