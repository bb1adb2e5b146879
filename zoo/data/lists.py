"""Reads a list of single values, such as prompts or phrases, from plain lines, JSON or a table."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.data.csv_reader import NO_SEPARATOR, detect_csv_layout, iterate_csv_records, iterate_csv_rows
from zoo.data.files import CSV_SUFFIXES, TABLE_SUFFIXES, DataFile
from zoo.data.json_reader import iterate_json_values
from zoo.data.rows import build_row, convert_number_to_text
from zoo.data.tables import iterate_file_records
from zoo.errors import ZooError, format_truncated_list

SAMPLE_LINE_COUNT = 20
JSON_START = re.compile(r'\[\s*("(?:[^"\\]|\\.)*"\s*[,\]]|[\[{]\s*["\d]|\])|\{\s*"(?:[^"\\]|\\.)*"\s*:')


def iterate_list_items(
    file: DataFile | Path, column_names: Sequence[str], *, encoding: str | None = None, require_header: bool = True
) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each item: a string, or a list if the file holds JSON.

    The suffix gives the format. Without the suffix of a table, the content does: JSON, a CSV file whose first row has
    the first of `column_names`, or else one item on each line.

    Args:
        file: The file to read.
        column_names: The columns that may hold the items, in lowercase. The first one that a row has is used.
        encoding: The encoding of `file` if that is a path. The default is UTF-8.
        require_header: If False, every row of a one-column CSV file with no known header is an item.

    Raises:
        ZooError: If the file is malformed or ambiguous.
    """
    if isinstance(file, Path):
        file = DataFile(file.expanduser(), encoding)
    for location, value in _iterate_values(file, column_names, require_header):
        if isinstance(value, Mapping):
            value = _select_column(location, value, column_names)
        value = convert_number_to_text(value)
        if not isinstance(value, str | list):
            raise ZooError(f"{location}: expected text, got {value!r:.60}.")
        yield location, value


def _iterate_values(file: DataFile, column_names: Sequence[str], require_header: bool) -> Iterable[tuple[str, Any]]:
    if file.format_suffix in CSV_SUFFIXES and not require_header:
        return _iterate_csv_with_optional_header(file, column_names)
    if file.format_suffix in TABLE_SUFFIXES:
        return iterate_file_records(file, column_names)
    sample_lines = list(islice((line.strip() for line in file.iterate_lines() if line.strip()), SAMPLE_LINE_COUNT))
    if JSON_START.match("\n".join(sample_lines)) or all(map(_is_json_string, sample_lines)):
        return iterate_json_values(file)
    first_cells = re.split(r"[,;\t|]", sample_lines[0].lower())
    is_header = all(re.fullmatch(r' ?"?\w*"?', cell) for cell in first_cells)
    if is_header and column_names[0] in (cell.strip(' "') for cell in first_cells):
        return iterate_csv_records(file, column_names)
    numbered_lines = enumerate(file.iterate_lines(), 1)
    return ((f"{file}, line {number}", line.removesuffix("\n")) for number, line in numbered_lines if line.strip())


def _iterate_csv_with_optional_header(file: DataFile, column_names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    layout = detect_csv_layout(file, column_names)
    if layout is None:
        return
    if layout.has_known_header:
        yield from iterate_csv_records(file, column_names)
        return
    separator = "," if layout.separator == NO_SEPARATOR else layout.separator
    headerless_layout = replace(layout, header_line_number=layout.header_line_number - 1, separator=separator)
    for line_number, cells in iterate_csv_rows(file, headerless_layout):
        values = [cell for cell in cells if cell.strip()]
        if len(values) > 1:
            raise ZooError(
                f"{file}, line {line_number}: the row has {len(values)} values. "
                f'Write one in each row, or add a header with the column "{column_names[0]}".'
            )
        yield f"{file}, line {line_number}", values[0]


def _select_column(location: str, record: Mapping[str, Any], column_names: Sequence[str]) -> Any:
    fields = build_row(location, record, {}).fields
    for name in column_names:
        if name in fields:
            return fields[name]
    raise ZooError(f'{location}: there is no column "{column_names[0]}". It has: {format_truncated_list(fields, 8)}.')


def _is_json_string(line: str) -> bool:
    try:
        return line.startswith('"') and isinstance(json.loads(line), str)
    except ValueError:
        return False
