"""Checks a request's origin, host name and API key."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.requests import Request

from zoo.serving.api_error import APIError


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_origin(request: Request, has_api_key: bool) -> None:
    """Raise a 403 for a cross-origin request and, if the server has no API key, for a non-loopback Host header."""
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    try:
        is_cross_origin = origin is not None and urlsplit(origin).netloc != host
        host_name = urlsplit(f"//{host}").hostname
    except ValueError:
        raise APIError(403, "the Host or Origin header is malformed.") from None
    if is_cross_origin:
        raise APIError(403, "cross-origin requests are not allowed.")
    if not has_api_key and not is_loopback(host_name):  # prevents DNS rebinding
        raise APIError(403, "a Host other than localhost requires the server to have an API key (ZOO_API_KEY).")


def check_api_key(request: Request, api_key: str | None) -> None:
    """Raise a 401 if `api_key` is set and is not the request's bearer token."""
    bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
    if api_key and not secrets.compare_digest(bearer_token.encode(), api_key.encode()):
        raise APIError(401, "the API key is missing or wrong.", code="invalid_api_key")
