"""The exception for invalid input, and functions that build its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class ZooError(ValueError):
    """Invalid input. The message names the cause and the remedy, and the CLI prints it without a traceback."""


class MissingOption(ZooError):
    """A part was selected without one of its required options."""


def suggest_names(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or lists them all if none is close."""
    candidates = sorted(valid_names)
    if close_matches := get_close_matches(str(name).lower(), candidates, n=1):
        return f'Did you mean "{close_matches[0]}"?'
    if not candidates:
        return "There are none."
    return f"Choose from: {', '.join(candidates)}."


def format_truncated_list(names: Iterable[str], max_count: int = 4) -> str:
    """Return the first `max_count` names, separated by commas and followed by the number omitted."""
    all_names = list(names)
    text = ", ".join(all_names[:max_count])
    if len(all_names) > max_count:
        text += f" and {len(all_names) - max_count} more"
    return text


def describe_exception(error: BaseException) -> str:
    """Return the message of a third-party exception, prefixed by its type unless it is a `ValueError`."""
    if isinstance(error, ValueError):
        return str(error)
    return f"{type(error).__name__}: {error}"


@contextmanager
def add_error_context(location: str) -> Iterator[None]:
    """Prefix the message of any `ZooError` raised in the block with `location`, such as a file name or a key."""
    try:
        yield
    except ZooError as error:
        raise type(error)(f"{location}: {error}") from error.__cause__


def import_optional(module_name: str, extra_name: str) -> Any:
    """Import and return a module that the gpt-zoo extra `extra_name` installs.

    Raises:
        ZooError: The module is not installed. The message gives the command that installs it.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError:
        raise ZooError(
            f"this feature requires {module_name}. In the gpt-zoo directory, run: pip install '.[{extra_name}]'"
        ) from None
