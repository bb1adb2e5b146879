"""Reads rows from table files, DataFrames and `datasets` objects."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from zoo.data.csv_reader import find_duplicate_columns, iterate_csv_records
from zoo.data.files import CSV_SUFFIXES, JSON_SUFFIXES, DataFile
from zoo.data.json_reader import iterate_json_values
from zoo.errors import ZooError, import_optional

PARQUET_BATCH_ROWS = 256


def iterate_file_records(file: DataFile, known_columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each row of a CSV, TSV, JSON or Parquet file."""
    if file.format_suffix in CSV_SUFFIXES:
        return iterate_csv_records(file, known_columns)
    if file.format_suffix in JSON_SUFFIXES:
        return iterate_json_values(file)
    return _iterate_parquet_records(file)


def is_table_object(source: object) -> bool:
    """Return whether `source` is a pandas or Polars DataFrame, an Arrow table, or a `datasets` dataset."""
    return any(hasattr(type(source), name) for name in ("itertuples", "iter_rows", "to_batches", "features"))


def iterate_object_records(table: Any, name: str = "the data") -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each row of an object for which `is_table_object` holds."""
    rows: Iterable[Mapping[str, Any]] = table
    if hasattr(type(table), "itertuples"):
        if duplicates := find_duplicate_columns(map(str, table.columns)):
            raise ZooError(f"the DataFrame repeats a column: {duplicates}.")
        rows = (dict(zip(table.columns, values, strict=True)) for values in table.itertuples(index=False, name=None))
    elif hasattr(type(table), "iter_rows"):
        rows = table.iter_rows(named=True)
    elif hasattr(type(table), "to_batches"):
        rows = (row for batch in table.to_batches(PARQUET_BATCH_ROWS) for row in batch.to_pylist())
    return _number_rows(rows, name)


def iterate_hub_records(name: str) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each row of `hf:owner/name[:config][@split]`."""
    location, _, split = name.removeprefix("hf:").partition("@")
    repository, _, config = location.partition(":")
    datasets = import_optional("datasets", "data")
    try:
        dataset = datasets.load_dataset(repository, config or None, split=split or "train")
    except (ValueError, OSError) as error:
        raise ZooError(f"cannot load {name}: {error}") from None
    return iterate_object_records(dataset, name)


def _iterate_parquet_records(file: DataFile) -> Iterator[tuple[str, Any]]:
    parquet = import_optional("pyarrow.parquet", "data")
    try:
        batches = parquet.ParquetFile(file.path).iter_batches(PARQUET_BATCH_ROWS)
        yield from _number_rows((row for batch in batches for row in batch.to_pylist()), str(file))
    except (ValueError, OSError) as error:
        raise ZooError(f"cannot read {file}: {error}") from None


def _number_rows(rows: Iterable[Mapping[str, Any]], name: str) -> Iterator[tuple[str, Any]]:
    for row_number, row in enumerate(rows, 1):
        yield f"{name}, row {row_number}", {column: _convert_cell(value) for column, value in row.items()}


def _convert_cell(value: Any) -> Any:
    """Return `value` in Python's own types, with None for a missing value.

    A columnar format gives every nested object the keys of all the others, as nulls. Those keys are removed.
    """
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):  # a NumPy array or scalar, or a tensor
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _convert_cell(member) for key, member in value.items() if member is not None}
    if isinstance(value, list | tuple):
        return [_convert_cell(member) for member in value]
    is_missing = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType")
    return None if is_missing else value
