"""Reads CSV and TSV files as spreadsheets and scripts write them: any separator, title rows, either TSV dialect."""

import csv
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from zoo.data.files import MAX_RECORD_CHARACTERS, DataFile
from zoo.errors import ZooError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # for a table with one column; a data file never holds this character
MAX_HEADER_LINE = 50  # the header must be within this many lines of the start
SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's first line
COLUMN_NAME = re.compile(r"[^\W\d][\w ()/.-]{0,39}")


@dataclass(frozen=True)
class CsvLayout:
    """Where the table of a CSV file starts, and its dialect."""

    header: list[str]
    header_line_number: int
    separator: str
    has_known_header: bool
    """Whether the header has one of the expected column names. If not, it may be a row of data."""
    skip_initial_space: bool = False
    has_quoting: bool = True


def iterate_csv_records(file: DataFile, known_columns: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location of each row and its values by column name. `known_columns` identifies the header."""
    layout = detect_csv_layout(file, known_columns)
    if layout is None:
        return
    column_names = [name for name in layout.header if name]
    if duplicates := find_duplicate_columns(column_names):
        raise ZooError(f"{file}, line {layout.header_line_number}: the header repeats a column: {duplicates}.")
    column_count = len(layout.header)
    for line_number, cells in iterate_csv_rows(file, layout):
        location = f"{file}, line {line_number}"
        if not _has_column_count(cells, column_count):
            raise ZooError(f"{location}: the row has {len(cells)} fields, and the header has {column_count}.")
        is_repeated_header = len(column_names) > 1 and cells[:column_count] == layout.header
        if not is_repeated_header:
            yield location, {name: cell for name, cell in zip(layout.header, cells, strict=False) if name}


def find_duplicate_columns(names: Iterable[str]) -> str | None:
    """Return two of `names` that differ at most in letter case and outer spaces, for an error message."""
    seen_names: dict[str, str] = {}
    for name in names:
        normalized_name = name.strip().lower()
        if normalized_name in seen_names:
            return f'"{seen_names[normalized_name]}" and "{name}"'
        seen_names[normalized_name] = name
    return None


def detect_csv_layout(file: DataFile, known_columns: Collection[str]) -> CsvLayout | None:
    """Return the layout of `file`, or None if it is blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    is_tsv = file.format_suffix == ".tsv"
    separators = "\t" + SEPARATORS if is_tsv else SEPARATORS
    numbered_lines = list(enumerate(islice(file.iterate_lines(), MAX_HEADER_LINE), 1))
    if numbered_lines and (declaration := SEPARATOR_DECLARATION.fullmatch(numbered_lines[0][1])):
        separators = declaration[1]
        del numbered_lines[0]
    candidates = [
        _parse_header(line, line_number, separators, known_columns)
        for line_number, line in numbered_lines
        if line.strip(f' \n"{separators}')
    ]
    if not candidates:
        return None
    header_index = _find_header_index(candidates)
    layout = candidates[header_index]
    if header_index:
        logging.getLogger("zoo").info("%s: the header is on line %d.", file, layout.header_line_number)
    if layout.separator == "\t" or is_tsv:
        layout = replace(layout, has_quoting=_detect_tsv_quoting(file, layout))
    return layout


def iterate_csv_rows(file: DataFile, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each row below the header that is not blank."""
    reader = csv.reader(
        islice(file.iterate_lines(), layout.header_line_number, None),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if layout.has_quoting else csv.QUOTE_NONE,
        skipinitialspace=layout.skip_initial_space,
        strict=True,
    )
    line_number = layout.header_line_number + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line_number, cells
            line_number = layout.header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise _CsvSyntaxError(
            f"{file}, line {line_number}: not valid CSV ({error}). In a quoted field, write each quote twice."
        ) from None


class _CsvSyntaxError(ZooError):
    """The quotes in a file are not balanced."""


def _parse_header(line: str, line_number: int, separators: str, known_columns: Collection[str]) -> CsvLayout:
    """Return the layout that the file would have if `line` were its header."""
    layouts = []
    for separator in separators:
        cells = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
        header = [cell.strip() for cell in cells]
        layout = CsvLayout(
            header=header,
            header_line_number=line_number,
            separator=separator if len(header) > 1 else NO_SEPARATOR,
            has_known_header=any(name.lower() in known_columns for name in header),
            skip_initial_space=len(header) > 1 and line.count(f"{separator} ") == len(header) - 1,
        )
        layouts.append(layout)
    return max(layouts, key=lambda layout: (layout.has_known_header, len(layout.header)))


def _find_header_index(candidates: Sequence[CsvLayout]) -> int:
    """Return the index of the header. A title row above it has no known column name, and usually fewer cells."""
    cell_counts = [sum(map(bool, candidate.header)) for candidate in candidates]
    for index, candidate in enumerate(candidates):
        if not candidate.has_known_header:
            continue
        titles = candidates[:index]
        are_titles_narrower = all(count < cell_counts[index] for count in cell_counts[:index])
        is_first_row_a_header = bool(titles) and all(
            COLUMN_NAME.fullmatch(name) and " " not in name for name in titles[0].header
        )
        is_all_names = all(COLUMN_NAME.fullmatch(name) for name in candidate.header if name)
        if are_titles_narrower or (is_all_names and not is_first_row_a_header):
            return index
    return 0


def _detect_tsv_quoting(file: DataFile, layout: CsvLayout) -> bool:
    """Return whether quotes delimit fields, as spreadsheets write TSV, or are ordinary text, as scripts write it."""
    if not any('"' in line for line in file.iterate_lines()):
        return False
    quoted_row_count = _count_valid_rows(file, layout)
    literal_row_count = _count_valid_rows(file, replace(layout, has_quoting=False))
    if literal_row_count is None or quoted_row_count == literal_row_count:
        return True
    if quoted_row_count is not None and len(layout.header) == 1:
        raise ZooError(
            f"{file} is ambiguous: it has {quoted_row_count} rows if quotes delimit fields, and {literal_row_count} if "
            "they are text. Save it as CSV or JSON Lines."
        )
    return False


def _count_valid_rows(file: DataFile, layout: CsvLayout) -> int | None:
    """Return the number of rows, or None if one of them is malformed under `layout`."""
    row_count = 0
    try:
        for _, cells in iterate_csv_rows(file, layout):
            if not _has_column_count(cells, len(layout.header)):
                return None
            row_count += 1
    except _CsvSyntaxError:
        return None
    return row_count


def _has_column_count(cells: Sequence[str], column_count: int) -> bool:
    return len(cells) >= column_count and not "".join(cells[column_count:]).strip()
