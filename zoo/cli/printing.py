"""Formats results for stdout. Progress and notes go to stderr."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import click
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

PIPED_WIDTH = 1000  # Columns, so that a table is not wrapped when stdout is not a terminal.


def format_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_to_json_types(value), indent=indent, ensure_ascii=False, default=str)


def print_json(value: Any) -> None:
    click.echo(format_json(value, indent=2))


def print_output_path(path: Path, as_json: bool) -> None:
    click.echo(format_json({"out": path}, indent=2) if as_json else path)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns. A heading that starts with ">" aligns its column to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        is_right_aligned = heading.startswith(">")
        table.add_column(Text(heading.lstrip(">")), justify="right" if is_right_aligned else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row))

    console = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def format_bytes(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:,.1f} MB"
    return f"{byte_count / 1e3:,.1f} kB"


def _to_json_types(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {key: _to_json_types(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN or infinity.
    return value
