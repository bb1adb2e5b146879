"""One row of a dataset, and the mapping from a table's own column names to the standard ones."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from zoo.data.csv_reader import find_duplicate_columns
from zoo.data.files import DataFile
from zoo.data.json_reader import JsonFloat
from zoo.errors import ZooError, add_error_context, format_truncated_list

type ColumnSpecification = str | Sequence[str] | Mapping[str, str] | None

CHUNK_CHARACTERS = 2**17
LAST_WORD_BOUNDARY = re.compile(r".*\w(?= \w)", re.DOTALL)
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class Row:
    """A row of a table, or a whole text file."""

    location: str
    """The file and line, for error messages."""

    fields: Mapping[str, Any]
    """The values by column name, in lowercase."""

    file: DataFile | None = None
    """The text file that this row stands for. Read it with `iterate_chunks`."""

    selected_columns: frozenset[str] = frozenset()
    """The standard column names that the user chose with `column`."""

    def get(self, name: str, kind: Any = str) -> Any:
        """Return the value in the column `name`, which must be an instance of the type `kind`.

        Where `kind` accepts only text, a number is returned as text.

        Raises:
            ZooError: If the column is missing, or its value has another type.
        """
        if self.file is not None:
            raise ZooError(f'{self.location}: plain text has no column "{name}". Use JSON, CSV or Parquet.')
        if name.lower() not in self.fields:
            raise ZooError(
                f'{self.location}: there is no column "{name}". It has: {format_truncated_list(self.fields, 8)}. '
                f"To use one of them, pass --column {name}=COLUMN."
            )
        value = self.fields[name.lower()]
        if not isinstance(value, kind):
            value = convert_number_to_text(value)
        if not isinstance(value, kind):
            raise ZooError(f'{self.location}: "{name}" cannot be {"null" if value is None else repr(value):.60}.')
        return value

    def get_json(self, name: str, kind: Any) -> Any:
        """Return a list or dict from the column `name`, which may hold it as JSON text, as a CSV cell does."""
        value = self.get(name, kind | str)
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise ZooError(f'{self.location}: "{name}" is not valid JSON: {error}.') from None
        if not isinstance(value, kind):
            raise ZooError(f'{self.location}: "{name}" cannot be {value!r:.60}.')
        return value

    def has_value(self, name: str) -> bool:
        """Return whether the column `name` exists, and is neither null nor empty."""
        return self.fields.get(name) not in (None, "", [], {})

    def add_location(self) -> AbstractContextManager[None]:
        """Return a context manager that prefixes the row's location to any `ZooError` raised inside it."""
        return add_error_context(self.location)

    def iterate_chunks(self) -> Iterator[str]:
        """Yield the row's text in chunks. A chunk ends before a space between words, where tokenizers split too."""
        if self.file is None:
            yield self.get("text")
            return
        pending_text = ""
        for chunk in self.file.iterate_chunks(CHUNK_CHARACTERS):
            if pending_text:
                boundary = LAST_WORD_BOUNDARY.match(pending_text)
                end_offset = boundary.end() if boundary else len(pending_text)
                yield pending_text[:end_offset]
                pending_text = pending_text[end_offset:]
            pending_text += chunk
        yield pending_text


def convert_number_to_text(value: Any) -> Any:
    """Return a number as text, spelled as in its file, and any other value unchanged."""
    if isinstance(value, JsonFloat):
        return value.literal
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and value == value  # NaN is missing
    return str(value) if is_number else value


def parse_column_mapping(column: ColumnSpecification, default_name: str = "text") -> dict[str, str]:
    """Return the table's column for each standard name. "prompt=Ticket" maps one, and "Body" maps `default_name`."""
    if isinstance(column, Mapping):
        column = [f"{name}={source}" for name, source in column.items()]
    mapping: dict[str, str] = {}
    for entry in [column] if isinstance(column, str) else column or ():
        name, has_name, source = (part.strip().lower() for part in entry.partition("="))
        if not has_name:
            source = name
            name = "messages" if source in CONVERSATION_COLUMNS else default_name
        if not name or not source:
            raise ZooError(f'column: expected COLUMN or NAME=COLUMN, such as prompt=Ticket, got "{entry}".')
        if mapping.setdefault(name, source) != source:
            raise ZooError(f'column: "{name}" is mapped to both "{mapping[name]}" and "{source}".')
    return mapping


def build_row(location: str, record: object, column_mapping: Mapping[str, str]) -> Row:
    """Return `record` as a row, with lowercase column names and `column_mapping` applied."""
    if not isinstance(record, Mapping):
        raise ZooError(f'{location}: a row must be an object such as {{"text": "..."}}, got {record!r:.60}.')
    fields = {str(name).strip().lower(): value for name, value in record.items()}
    if len(fields) < len(record):
        raise ZooError(f"{location}: the row repeats a column: {find_duplicate_columns(map(str, record))}.")
    if not column_mapping:
        return Row(location, fields)
    for source in column_mapping.values():
        if source not in fields:
            raise ZooError(f'{location}: there is no column "{source}". It has: {format_truncated_list(fields, 8)}.')
    mapped_fields = {name: value for name, value in fields.items() if name not in column_mapping.values()}
    mapped_fields |= {name: fields[source] for name, source in column_mapping.items()}
    return Row(location, mapped_fields, selected_columns=frozenset(column_mapping))
