"""Reads JSON Lines and JSON arrays one value at a time, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self

from zoo.data.files import MAX_RECORD_CHARACTERS, DataFile
from zoo.errors import ZooError

CHUNK_CHARACTERS = 2**20
MAX_TOKEN_CHARACTERS = 16  # a parse that ends this close to the end of the buffer may have seen only part of a token
NON_WHITESPACE = re.compile(r"[^ \t\r\n]")
ARRAY_OF_NUMBERS = re.compile(r"\[\s*-?\d")


class JsonFloat(float):
    """A number that keeps its spelling, so that 1.50 is still "1.50" where text is expected."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number


def iterate_json_values(file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each element of a JSON array, or of each value of a JSON Lines file.

    An array of numbers is one value, a list of token ids.
    """
    scanner = _JsonScanner(file)
    if scanner.peek_character() == "[" and not ARRAY_OF_NUMBERS.match(scanner.buffer, scanner.offset):
        yield from scanner.iterate_array()
    while scanner.peek_character():
        yield scanner.read_value()


class _JsonScanner:
    """Applies the standard decoder to a sliding buffer, and counts lines."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.chunks = file.iterate_chunks(CHUNK_CHARACTERS)
        self.decoder = json.JSONDecoder(parse_float=JsonFloat)
        self.buffer = ""
        self.offset = 0
        self.line_number = 1

    @property
    def location(self) -> str:
        return f"{self.file}, line {self.line_number}"

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := NON_WHITESPACE.search(self.buffer, self.offset)):
            self._advance_offset(len(self.buffer))
            if not self._extend_buffer():
                return ""
        self._advance_offset(match.start())
        return match[0]

    def iterate_array(self) -> Iterator[tuple[str, Any]]:
        self.offset += 1
        element_count = 0
        while self.peek_character() != "]":
            location, value = self.read_value()
            element_count += 1
            yield f"{location}, element {element_count}", value
            separator = self.peek_character()
            if separator not in (",", "]"):
                raise ZooError(f"{self.location}: not valid JSON (expected ',' or ']' after an element).")
            self.offset += separator == ","
        self.offset += 1

    def read_value(self) -> tuple[str, Any]:
        location = self.location
        while True:
            try:
                value, end_offset = self.decoder.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                if (error.msg.startswith("Unterminated") or self._is_near_end(error.pos)) and self._extend_buffer():
                    continue
                raise ZooError(f"{location}: not valid JSON ({error.msg}).") from None
            except RecursionError:
                raise ZooError(f"{location}: the JSON is nested too deeply.") from None
            except ValueError as error:  # an integer with too many digits
                raise ZooError(f"{location}: {error}") from None
            if not (self._is_near_end(end_offset) and self._extend_buffer()):
                self._advance_offset(end_offset)
                return location, value

    def _is_near_end(self, offset: int) -> bool:
        return len(self.buffer) - offset < MAX_TOKEN_CHARACTERS

    def _advance_offset(self, offset: int) -> None:
        self.line_number += self.buffer.count("\n", self.offset, offset)
        self.offset = offset

    def _extend_buffer(self) -> bool:
        """Double the unread text, so that a long value is parsed in linear time. Return False if there is no more."""
        unread_length = len(self.buffer) - self.offset
        if unread_length > MAX_RECORD_CHARACTERS:
            raise ZooError(f"{self.location}: a JSON value exceeds the limit of {MAX_RECORD_CHARACTERS:,} characters.")
        new_text = "".join(next(self.chunks, "") for _ in range(1 + unread_length // CHUNK_CHARACTERS))
        if new_text:
            self.buffer = self.buffer[self.offset :] + new_text
            self.offset = 0
        return bool(new_text)
