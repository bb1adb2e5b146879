"""A scanner for JSON values and for the dialects of JSON in which models write arguments."""

import ast
import json
import re
from typing import Any

CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
WHITESPACE_PATTERN = re.compile(r"\s*")
SCALAR_PATTERN = re.compile(rf"{'|'.join(CONSTANTS)}|-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
QUOTED_STRING_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)


class LiteralScanner:
    """Reads values from `text`: JSON, plus Python's strings and constants, and unquoted keys.

    Every method raises `ValueError` on malformed or incomplete text.

    Args:
        text: The text to scan.
        raw_string_delimiter: Encloses a string that has no escape sequences.
    """

    def __init__(self, text: str, raw_string_delimiter: str = "") -> None:
        self._text = text
        self._position = 0
        self._raw_string_delimiter = raw_string_delimiter

    def is_at_end(self) -> bool:
        """Return whether only whitespace remains."""
        self._match_pattern(WHITESPACE_PATTERN)
        return self._position == len(self._text)

    def skip_token(self, token: str) -> bool:
        """Consume whitespace, and `token` if it follows. Return whether it did."""
        self._match_pattern(WHITESPACE_PATTERN)
        has_token = self._text.startswith(token, self._position)
        if has_token:
            self._position += len(token)
        return has_token

    def expect_token(self, token: str) -> None:
        """Consume whitespace and `token`."""
        if not self.skip_token(token):
            raise ValueError(f"expected {token!r} at character {self._position}.")

    def expect_end(self) -> None:
        """Check that only whitespace remains."""
        if not self.is_at_end():
            raise ValueError(f"unexpected text at character {self._position}.")

    def read_until(self, delimiter: str) -> str:
        """Consume and return the text before the next `delimiter`, and consume the delimiter."""
        start = self._position
        end = self._text.index(delimiter, start)
        self._position = end + len(delimiter)
        return self._text[start:end]

    def read_value(self) -> Any:
        """Consume and return one value."""
        if self.skip_token("{"):
            return self.read_members(assignment=":", closing="}")
        if self.skip_token("["):
            items: list[Any] = []
            while self.has_next_item("]", is_first=not items):
                items.append(self.read_value())
            return items
        string = self._read_string()
        if string is not None:
            return string
        scalar = self._match_pattern(SCALAR_PATTERN)
        return CONSTANTS[scalar] if scalar in CONSTANTS else json.loads(scalar)

    def read_members(self, assignment: str, closing: str) -> dict[str, Any]:
        """Consume and return comma-separated pairs of a key, `assignment` and a value, and consume `closing`."""
        members: dict[str, Any] = {}
        while self.has_next_item(closing, is_first=not members):
            key = self._read_string()
            if key is None:
                key = self.read_until(assignment).strip()
            else:
                self.expect_token(assignment)
            members[key] = self.read_value()
        return members

    def has_next_item(self, closing: str, is_first: bool) -> bool:
        """Consume the comma before a list's next item and return True, or consume `closing` and return False."""
        if is_first or self.skip_token(","):
            return not self.skip_token(closing)
        self.expect_token(closing)
        return False

    def _read_string(self) -> str | None:
        if self._raw_string_delimiter and self.skip_token(self._raw_string_delimiter):
            return self.read_until(self._raw_string_delimiter)
        literal = self._match_pattern(QUOTED_STRING_PATTERN)
        if not literal:
            return None
        try:
            return json.loads(literal, strict=False)
        except ValueError:
            return _parse_python_string(literal)

    def _match_pattern(self, pattern: re.Pattern[str]) -> str:
        """Consume and return the match of `pattern` at the current position, which is empty if there is none."""
        match = pattern.match(self._text, self._position)
        if match is None:
            return ""
        self._position = match.end()
        return match[0]


def _parse_python_string(literal: str) -> str:
    try:
        return ast.literal_eval(literal.replace("\n", "\\n"))
    except SyntaxError as error:
        raise ValueError(f"invalid string literal: {error.msg}.") from None
