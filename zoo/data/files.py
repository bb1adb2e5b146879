"""Finds data files, and opens them as text."""

import glob
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TextIO

from zoo.errors import ZooError, format_truncated_list

MAX_RECORD_CHARACTERS = 2**26  # in one line, CSV field or JSON value
BYTE_ORDER_MARK = "\ufeff"
DECOMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, ".parquet")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".arrow")
OUTPUT_MARKERS = ("run.json", "study.json", "zoo.toml")  # a directory with one of these is our own output


@dataclass(frozen=True)
class DataFile:
    """A data file, which may be compressed."""

    path: Path
    encoding: str | None = None
    """As `open` takes it. None is UTF-8."""
    display_name: str | None = None
    """The name in error messages, if `path` is a temporary copy."""

    def __str__(self) -> str:
        return self.display_name or str(self.path)

    @property
    def format_suffix(self) -> str:
        """The lowercase suffix that gives the format: ".jsonl" for "a.JSONL.gz"."""
        is_compressed = self.path.suffix.lower() in DECOMPRESSION_MODULES
        return Path(self.path.stem if is_compressed else self.path).suffix.lower()

    def iterate_lines(self) -> Iterator[str]:
        """Yield each line, with its line ending translated to a newline."""
        with self._open_text() as file:
            line = file.readline(MAX_RECORD_CHARACTERS + 1).removeprefix(BYTE_ORDER_MARK)
            while line:
                if len(line) > MAX_RECORD_CHARACTERS:
                    raise ZooError(f"{self} has a line that exceeds the limit of {MAX_RECORD_CHARACTERS:,} characters.")
                yield self._check_text(line)
                line = file.readline(MAX_RECORD_CHARACTERS + 1)

    def iterate_chunks(self, chunk_size: int) -> Iterator[str]:
        """Yield the text in chunks of `chunk_size` characters."""
        with self._open_text() as file:
            chunk = file.read(1).removeprefix(BYTE_ORDER_MARK)
            chunk += file.read(chunk_size - len(chunk))
            while chunk:
                yield self._check_text(chunk)
                chunk = file.read(chunk_size)

    @contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        if self.format_suffix in UNSUPPORTED_SUFFIXES:
            raise ZooError(f"{self}: {self.format_suffix} files are not supported. Save it as CSV, JSON or plain text.")
        module = import_module(DECOMPRESSION_MODULES.get(self.path.suffix.lower(), "io"))
        codec_errors = [getattr(module, name) for name in ("LZMAError", "ZstdError") if hasattr(module, name)]
        try:
            with module.open(self.path, "rt", encoding=self.encoding or "utf-8") as file:
                yield file
        except UnicodeError:
            raise self._build_encoding_error() from None
        except LookupError:
            raise ZooError(f'encoding: "{self.encoding}" is not a known text encoding.') from None
        except (OSError, EOFError, zlib.error, *codec_errors) as error:
            raise ZooError(f"cannot read {self}: {getattr(error, 'strerror', None) or error}.") from None

    def _check_text(self, text: str) -> str:
        if "\0" in text:
            raise self._build_encoding_error(": it has NUL characters")
        return text

    def _build_encoding_error(self, cause: str = "") -> ZooError:
        return ZooError(
            f"{self} is not {self.encoding or 'UTF-8'} text{cause}. "
            "Save it as UTF-8, or set `encoding` (--encoding), for example to utf-16 or cp1252."
        )


def find_data_files(name: str) -> list[Path]:
    """Return the files that a path, a directory or a glob pattern names, in sorted order. There may be none.

    Directories and patterns skip training runs, studies and saved models, so an output may lie among the data.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return _list_directory(path)
    if path.exists():
        paths = [path]
    else:
        root = next((parent for parent in path.parents if not glob.has_magic(str(parent))), path.parent)
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
        paths = [match for match in matches if not match.is_dir() and not _is_inside_output(match, root)]
    if not all(path.is_file() for path in paths):
        raise ZooError(f"{name} is not a regular file. Data is read more than once, so it cannot be a pipe.")
    return paths


def _list_directory(directory: Path) -> list[Path]:
    paths = []
    for path in sorted(directory.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if path.is_file() and not is_hidden and not _is_inside_output(path, directory):
            paths.append(path)
    known_suffixes = (*TEXT_SUFFIXES, *TABLE_SUFFIXES)
    known_paths = [path for path in paths if DataFile(path).format_suffix in known_suffixes]
    # Beside other data, a .json file is usually metadata.
    data_paths = [path for path in known_paths if DataFile(path).format_suffix != ".json"] or known_paths
    if not data_paths:
        raise ZooError(f"{directory} has no files that end in {', '.join(known_suffixes)}. Use a glob pattern.")
    if skipped_names := sorted(path.name for path in set(paths) - set(data_paths)):
        logging.getLogger("zoo").warning(
            "%s: skipped %s. Use a glob pattern to include them.", directory, format_truncated_list(skipped_names)
        )
    return data_paths


def _is_inside_output(path: Path, root: Path) -> bool:
    subdirectories = path.parents[: len(path.parts) - len(root.parts) - 1]
    return any((directory / marker).is_file() for directory in subdirectories for marker in OUTPUT_MARKERS)
