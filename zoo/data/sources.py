"""`zoo.Data`: the one reader of datasets for training, evaluation and compression."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
lazy from pydoc_data.topics import topics

from zoo.data.files import TABLE_SUFFIXES, DataFile, find_data_files
from zoo.data.rows import CONVERSATION_COLUMNS, ColumnSpecification, Row, build_row, parse_column_mapping
from zoo.data.tables import is_table_object, iterate_file_records, iterate_hub_records, iterate_object_records
from zoo.errors import ZooError, format_truncated_list

DataSource = str | Path | Iterable[Any]

DEMO_DATASET = "python-docs"
MAX_PATH_BYTES = 250  # a longer string is a text
HEADER_COLUMNS = frozenset({"text", "prompt", "source", "instruction", "chosen", *CONVERSATION_COLUMNS})


class Data:
    """A dataset that is read row by row, in bounded memory. It can be iterated any number of times.

    Args:
        source: A file, a directory, a glob pattern, `hf:owner/name[:config][@split]`, a text, a DataFrame, a
            `datasets` dataset, or a list of those and of dicts.
        column: The column that holds the text, or mappings to standard names such as `["prompt=Ticket"]`.
        encoding: The encoding of the files, as `open` takes it. The default is UTF-8.

    Raises:
        ZooError: If a file does not exist. Iterating raises it for a malformed row, with the file and line.
    """

    def __init__(self, source: DataSource, column: ColumnSpecification = None, *, encoding: str | None = None) -> None:
        self.items: list[Any] = _expand_source(source)
        self.column_mapping: dict[str, str] = parse_column_mapping(column)
        self.encoding: str | None = encoding
        if isinstance(source, Data):
            self.column_mapping = self.column_mapping or source.column_mapping
            self.encoding = encoding or source.encoding

    def __str__(self) -> str:
        file_names = [str(item) for item in self.items if isinstance(item, Path)]
        return format_truncated_list(file_names, 2) or "the data"

    def __iter__(self) -> Iterator[Row]:
        header_columns = HEADER_COLUMNS | set(self.column_mapping.values())
        for item_number, item in enumerate(self.items, 1):
            records: Iterable[tuple[str, Any]]
            if isinstance(item, Path):
                file = DataFile(item, self.encoding)
                if file.format_suffix not in TABLE_SUFFIXES:
                    yield Row(str(file), {}, file)
                    continue
                records = iterate_file_records(file, header_columns)
            elif isinstance(item, str):
                records = iterate_hub_records(item)
            elif is_table_object(item):
                records = iterate_object_records(item)
            else:
                records = [(f"row {item_number}", item)]
            for location, record in records:
                yield build_row(location, {"text": record} if isinstance(record, str) else record, self.column_mapping)


def _expand_source(source: DataSource) -> list[Any]:
    """Return the file paths, hub dataset names, table objects and dicts that `source` consists of."""
    if isinstance(source, Data):
        return source.items
    if isinstance(source, Mapping):
        raise ZooError(
            f"data cannot be a mapping (it has the keys {format_truncated_list(map(str, source))}). "
            'Pass a list of rows, or one split, such as dataset["train"].'
        )
    if isinstance(source, str | Path) or is_table_object(source):
        source = [source]
    if not isinstance(source, Iterable):
        raise ZooError(f"data must be a path, a text, a table or a list of rows, got {source!r:.60}.")
    return [item for entry in source for item in _expand_entry(entry)]


def _expand_entry(entry: Any) -> list[Any]:
    if not isinstance(entry, str | Path):
        return [entry]
    name = str(entry)
    if isinstance(entry, str) and ("\n" in name or "\0" in name or len(name.encode(errors="replace")) > MAX_PATH_BYTES):
        return [{"text": name}]
    if name and (paths := find_data_files(name)):
        return paths
    if name == DEMO_DATASET:
        return [{"text": "\n".join(topics.values())}]
    if name.startswith("hf:"):
        return [name]
    looks_like_path = " " not in name or re.search(r"/|\.[A-Za-z]+$", name)
    if isinstance(entry, str) and not looks_like_path:
        return [{"text": name}]
    raise ZooError(f'there is no file or directory "{name}".')
