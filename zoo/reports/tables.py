"""Formats a study's rows as CSV, Markdown, LaTeX and JSON."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from zoo.filesystem import write_atomically

type Row = dict[str, Any]

NUMBER_FORMATS = {"parameters": ",", "steps": ",", "seconds": ".0f", "lr": "g", "difference": "+.4f", "runs": "d"}
DEFAULT_NUMBER_FORMAT = ".4f"
HEADINGS = {"margin": "± 95%", "sd": "SD"}
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "\n": " ",
}


def list_columns(rows: list[Row]) -> list[str]:
    """Return the keys of all rows in order, except those whose values are lists."""
    return list(dict.fromkeys(key for row in rows for key, value in row.items() if not isinstance(value, list)))


def format_cells(rows: list[Row]) -> list[list[str]]:
    """Return the headings, followed by each row's cells as text."""
    columns = list_columns(rows)
    headings = [HEADINGS.get(column, column.replace("_", " ")) for column in columns]
    return [headings, *([_format_cell(column, row.get(column)) for column in columns] for row in rows)]


def write_tables(rows: list[Row], output_directory: Path) -> None:
    """Write `results.csv`, `.md`, `.tex` and `.json`."""
    contents = {
        "csv": _format_csv(rows),
        "md": _format_markdown(rows),
        "tex": _format_latex(rows),
        "json": json.dumps({"arms": rows}, indent=2),
    }
    for suffix, text in contents.items():
        with write_atomically(output_directory / f"results.{suffix}", overwrite=True) as temporary_path:
            temporary_path.write_text(text.rstrip() + "\n", encoding="utf-8")


def _format_cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return format(value, NUMBER_FORMATS.get(column, DEFAULT_NUMBER_FORMAT))


def _format_csv(rows: list[Row]) -> str:
    columns = list_columns(rows)
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    return output.getvalue()


def _escape_formula(value: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value


def _format_markdown(rows: list[Row]) -> str:
    headings, *body = ([_escape_markdown(cell) for cell in cells] for cells in format_cells(rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *body])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>&|\[\]$~]", r"\\\g<0>", " ".join(text.split()))


def _format_latex(rows: list[Row]) -> str:
    escapes = str.maketrans(LATEX_ESCAPES)
    headings, *body = (" & ".join(cell.translate(escapes) for cell in cells) + r" \\" for cells in format_cells(rows))
    alignments = "".join("l" if isinstance(rows[0].get(column), str) else "r" for column in list_columns(rows))
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\hline", headings, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines)
