"""Reads and validates the JSON body of a request, within limits on its size, nesting and arrival time."""

import asyncio
import json
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect, Request

from zoo.serving.api_error import APIError, create_parameter_error

MAX_BODY_BYTES = 4 * 2**20
MAX_NESTING_DEPTH = 100
BODY_TIMEOUT_SECONDS = 30
# Identifiers, storage flags and cache or latency hints, which cannot change the result.
IGNORED_PARAMETERS = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "cache_control"),
    }
)


class RequestBody(BaseModel):
    """A request's parameters. An unknown parameter is an error, and null means the default."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    async def read_from(cls, request: Request) -> Self:
        """Return the validated body of `request`, or raise `APIError`."""
        content = await _read_bytes(request)
        try:
            parameters = json.loads(content)
        except ValueError, RecursionError:
            raise APIError(400, "the body is not valid JSON.") from None
        if not isinstance(parameters, dict):
            raise APIError(400, "the body must be a JSON object.")
        _check_nesting_depth(parameters)
        try:
            return cls.model_validate(drop_null_values(parameters, IGNORED_PARAMETERS))
        except ValidationError as error:
            first_error = error.errors()[0]
            param = str(first_error["loc"][0])
            if first_error["type"] != "extra_forbidden":
                raise create_parameter_error(param, f"{first_error['msg']}.") from None
            path = ".".join(map(str, first_error["loc"]))
            raise APIError(400, f"{path}: it is not supported.", param=param) from None


def drop_null_values[T](parameters: dict[str, T], ignored_names: frozenset[str] = frozenset()) -> dict[str, T]:
    """Return `parameters` without null values and without `ignored_names`."""
    return {name: value for name, value in parameters.items() if value is not None and name not in ignored_names}


async def _read_bytes(request: Request) -> bytes:
    size_error = APIError(413, f"a body may have at most {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise size_error
    except TimeoutError, ClientDisconnect:
        raise APIError(408, f"the body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
    return bytes(content)


def _check_nesting_depth(parameters: dict[str, object]) -> None:
    containers: list[dict[str, object] | list[object]] = [parameters]
    for _ in range(MAX_NESTING_DEPTH):
        children = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [value for values in children for value in values if isinstance(value, dict | list)]
        if not containers:
            return
    raise APIError(400, f"the body may have at most {MAX_NESTING_DEPTH} levels of nesting.")
