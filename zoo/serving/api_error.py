"""Errors in the format of OpenAI's API."""

import logging
from traceback import format_tb

from zoo.errors import ZooError
from zoo.generation.request import PromptTooLongError

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class APIError(Exception):
    """An error response. `param` names the request parameter that caused it."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
        self.details = {"message": message, "type": error_type, "param": param, "code": code}

    @property
    def body(self) -> dict[str, object]:
        """The JSON body of the response."""
        return {"error": self.details}


def create_parameter_error(param: str, cause: str) -> APIError:
    """Return a 400 error for the request parameter `param`."""
    return APIError(400, f"{param}: {cause}", param=param)


def convert_to_api_error(error: Exception) -> APIError:
    """Return the response for `error`. An unexpected exception is logged and becomes a 500."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, PromptTooLongError):
        cause = str(error).partition(". ")[0]  # the remedy names options that clients cannot set
        return APIError(400, f"{cause}.", code="context_length_exceeded")
    if isinstance(error, ZooError):
        prefix, separator, _ = str(error).partition(": ")
        return APIError(400, str(error), param=prefix if separator and prefix.isidentifier() else None)
    # The log has the traceback but not the message, which might quote a prompt.
    traceback = "".join(format_tb(error.__traceback__))
    logging.getLogger("zoo").error("%s in a request:\n%s", type(error).__name__, traceback)
    return APIError(500, "the server failed on this request.")
