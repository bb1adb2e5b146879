"""Reads text, TOML and JSON files, and writes files and directories atomically."""

import errno
import json
import os
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
lazy from filelock import FileLock

from zoo.errors import ZooError

MAX_TOML_BYTES = 4 * 2**20
TRANSACTION_DIRECTORY = ".zoo-write"


def read_toml(path: Path) -> dict[str, Any]:
    """Return the content of a TOML file of at most `MAX_TOML_BYTES`."""
    if path.is_file() and path.stat().st_size > MAX_TOML_BYTES:
        raise ZooError(f"{path}: a TOML file may hold at most {MAX_TOML_BYTES:,} bytes.")
    return _parse_file(path, tomllib.loads, "TOML")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file whose top-level value is an object."""
    return _parse_file(path, json.loads, "JSON")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` as indented UTF-8 JSON. Use `write_atomically` to make the write atomic."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without its byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ZooError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror}.") from None


def _parse_file(path: Path, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = parse(text)
    except ValueError as error:
        raise ZooError(f"{path} is not valid {language}: {error}") from None
    except RecursionError:
        raise ZooError(f"{path} is nested too deeply.") from None
    if not isinstance(content, dict):
        raise ZooError(f"{path} must hold a {language} object.")
    return content


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the cache. The environment variable `ZOO_CACHE` overrides its root."""
    return Path(os.environ.get("ZOO_CACHE") or user_cache_path("gpt-zoo"), name).expanduser()


def check_output_path(output: str | Path, overwrite: bool = False) -> None:
    """Raise `ZooError` if `output` is a file or a non-empty directory, unless `overwrite` is set."""
    output = Path(output).expanduser()
    if overwrite or not output.exists():
        return
    if not output.is_dir() or any(entry.name != TRANSACTION_DIRECTORY for entry in output.iterdir()):
        raise ZooError(f"{output} already exists. Choose another path, or pass --overwrite (overwrite=True).")


def check_output_is_not_input(
    output: str | Path, inputs: Iterable[str | Path], *, include_subdirectories: bool = False
) -> None:
    """Raise `ZooError` if `output` is one of `inputs`, under any spelling or link.

    Args:
        output: The file or directory to be written.
        inputs: The files and directories that the job reads. Those that do not exist, such as hub ids, are skipped.
        include_subdirectories: Also reject an output inside an input directory. Set it for inputs that are
            read recursively, such as a data directory.
    """
    resolved_output = Path(output).expanduser().resolve()
    for input_path in inputs:
        if _is_same_file(resolved_output, input_path):
            raise ZooError(f"the output {output} is also the input {input_path}. Choose another output path.")
        if include_subdirectories and any(_is_same_file(parent, input_path) for parent in resolved_output.parents):
            raise ZooError(f"the output {output} is inside the input {input_path}. Choose a path outside it.")


def _is_same_file(path: Path, other: str | Path) -> bool:
    try:
        return path.samefile(Path(other).expanduser())
    except OSError:
        return False


@contextmanager
def write_atomically(
    output: str | Path,
    *,
    overwrite: bool = False,
    manifest_names: Collection[str] = (),
    list_obsolete_files: Callable[[Path, Path], Iterable[str]] = lambda old, new: (),
) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory, and publish that as `output` on success.

    An existing directory is updated in place, in a `DirectoryTransaction`, so its other files stay untouched.

    Args:
        output: The file or directory to write.
        overwrite: Whether `output` may already have content.
        manifest_names: The files by which readers recognize the directory's format. They are absent while the
            directory holds a mixture of old and new files.
        list_obsolete_files: Given the existing directory and the temporary one, returns the relative paths to
            delete in the same transaction.

    Raises:
        ZooError: If `output` exists and `overwrite` is false, or if writing fails. `output` is then unchanged.
    """
    destination = Path(output).expanduser().resolve()
    try:
        if destination.is_dir():
            with DirectoryTransaction(destination).acquire_lock() as transaction:
                check_output_path(output, overwrite)
                yield transaction.new_directory
                transaction.commit_files(list_obsolete_files(destination, transaction.new_directory), manifest_names)
            return
        check_output_path(output, overwrite)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{destination.name}.", dir=destination.parent) as staging_directory:
            temporary_path = Path(staging_directory, "new")
            yield temporary_path
            _sync_files(temporary_path)
            check_output_path(output, overwrite)  # Another process may have written it in the meantime.
            temporary_path.replace(destination)
    except OSError as error:
        raise ZooError(f"cannot write {destination}: {error.strerror or error}. Nothing was changed.") from None


class DirectoryTransaction:
    """Replaces several files of an existing directory, all or none.

    New files are staged inside the directory, which may be a mount point. A commit writes a journal, moves the old
    files out and the new files in, and deletes the journal. A journal that remains means that the commit failed or
    that its process was killed, and the next holder of the lock rolls it back.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.staging_directory = directory / TRANSACTION_DIRECTORY
        self.new_directory = self.staging_directory / "new"
        self.old_directory = self.staging_directory / "old"
        self.journal_path = self.staging_directory / "journal.json"

    @contextmanager
    def acquire_lock(self) -> Iterator[DirectoryTransaction]:
        """Wait for other writers, and roll back any uncommitted change both on entry and on exit."""
        lock_path = self.staging_directory / "lock"
        try:
            with FileLock(lock_path):
                self._roll_back()
                try:
                    yield self
                finally:
                    self._roll_back()
                    with suppress(OSError):  # Windows cannot delete an open file.
                        lock_path.unlink()
        finally:
            with suppress(OSError):  # The next writer is already using it.
                self.staging_directory.rmdir()

    def commit_files(self, obsolete_names: Iterable[str], manifest_names: Collection[str]) -> None:
        """Move the files of `new_directory` into the directory, and delete `obsolete_names` from it."""
        if not self.new_directory.is_dir():
            raise IsADirectoryError(errno.EISDIR, "it is a directory, and the output is a file")
        new_files = (path for path in self.new_directory.rglob("*") if not path.is_dir())
        new_names = [path.relative_to(self.new_directory).as_posix() for path in new_files]
        old_names = [name for name in {*new_names, *obsolete_names} if os.path.lexists(self.directory / name)]
        for name in old_names:
            if (self.directory / name).is_dir():
                raise IsADirectoryError(errno.EISDIR, f"{name} is a directory, and the output has a file of that name")

        old_names.sort(key=lambda name: name not in manifest_names)
        new_names.sort(key=lambda name: name in manifest_names)
        moves = [(name, f"{TRANSACTION_DIRECTORY}/old/{name}") for name in old_names]
        moves += [(f"{TRANSACTION_DIRECTORY}/new/{name}", name) for name in new_names]
        _sync_files(self.new_directory)
        with write_atomically(self.journal_path) as temporary_path:
            write_json(temporary_path, {"moves": moves})
        for source, destination in moves:
            (self.directory / destination).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / source).replace(self.directory / destination)
        self.journal_path.unlink()

    def _roll_back(self) -> None:
        if self.journal_path.exists():
            for source_name, destination_name in reversed(read_json(self.journal_path)["moves"]):
                source = self._resolve_journal_entry(source_name)
                destination = self._resolve_journal_entry(destination_name)
                if os.path.lexists(destination) and not os.path.lexists(source):
                    destination.replace(source)
            self.journal_path.unlink()
        shutil.rmtree(self.new_directory, ignore_errors=True)
        shutil.rmtree(self.old_directory, ignore_errors=True)

    def _resolve_journal_entry(self, name: str) -> Path:
        path = self.directory / name
        if not path.parent.resolve().is_relative_to(self.directory.resolve()):
            raise ZooError(f"{self.journal_path} names {name}, which is outside {self.directory}.")
        return path


def recover_interrupted_write(directory: Path) -> None:
    """Restore the previous content of `directory` if a process was killed while replacing its files."""
    transaction = DirectoryTransaction(directory)
    if not transaction.journal_path.exists():
        return
    try:
        with transaction.acquire_lock():
            pass
    except OSError as error:
        raise ZooError(f"cannot roll back an interrupted write to {directory}: {error.strerror or error}.") from None


def _sync_files(root: Path) -> None:
    for path in [root, *root.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
