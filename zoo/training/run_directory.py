"""The output directory of a run: a saved model, the best so far, with the run's record, metrics and checkpoint."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zoo.checkpoint.model_files import MANIFEST
from zoo.errors import ZooError
from zoo.filesystem import read_json, read_text, write_atomically, write_json

RECORD_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
TRAINER_FILE = "trainer.safetensors"
CHECKPOINT_PREFIX = "step-"
FORMAT = 1
REQUIRED_RECORD_KEYS = ("variant", "weights", "data", "options")


class RunDirectory:
    """Reads and writes the files of one run. It is also the logger that appends to `metrics.jsonl`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints_path = self.path / "checkpoints"

    def read_record(self, resume: bool) -> dict[str, Any] | None:
        """Return the record of the run in the directory, or None if the directory is empty or does not exist.

        Raises:
            ZooError: If it holds a run and `resume` is false, or if it holds anything other than a run.
        """
        if not (self.path / RECORD_FILE).is_file():
            if self._has_visible_content():
                raise ZooError(f"{self.path} already exists, and is not a run. Choose another output directory.")
            return None
        if not resume:
            raise ZooError(f"{self.path} holds another run. Choose another output directory, or pass --resume.")
        record = read_json(self.path / RECORD_FILE)
        if record.get("format") != FORMAT:
            raise ZooError(f"{self.path} holds a run in format {record.get('format')}, not {FORMAT}. Upgrade gpt-zoo.")
        if missing_keys := [key for key in REQUIRED_RECORD_KEYS if key not in record]:
            raise ZooError(f'{self.path / RECORD_FILE} is damaged: it has no "{missing_keys[0]}".')
        return record

    def check_resumable(self) -> None:
        """Raise `ZooError` if resuming would restart at step 0 and overwrite a trained model."""
        if self.find_last_checkpoint() is None and (self.path / MANIFEST).exists():
            raise ZooError(
                f"{self.path} holds a trained model but no checkpoint, so the run cannot be resumed. "
                + self.describe_how_to_continue()
            )

    def describe_how_to_continue(self) -> str:
        """Return the remedy for a run that cannot be resumed."""
        return (
            f"To continue from its saved model, start a new run: zoo train {self.path} --data DATA --out NEW_DIRECTORY"
        )

    @contextmanager
    def acquire_lock(self, expected_record: dict[str, Any] | None, new_record: dict[str, Any]) -> Iterator[None]:
        """Lock the directory, verify that it still holds `expected_record`, and write `new_record`.

        Raises:
            ZooError: If another process holds the lock, or has written here since `expected_record` was read.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise ZooError(f"another process is training in {self.path}.") from None
        except OSError as error:
            raise ZooError(f"cannot write {self.path}: {error.strerror or error}.") from None
        with lock:
            if self.read_record(resume=True) != expected_record:
                raise ZooError(f"another run has written to {self.path} since this one started. Nothing was changed.")
            self.check_resumable()
            for partial_path in self.checkpoints_path.glob(f".{CHECKPOINT_PREFIX}*"):  # left by a killed process
                shutil.rmtree(partial_path)
            with write_atomically(self.path / RECORD_FILE, overwrite=True) as temporary_path:
                write_json(temporary_path, {"format": FORMAT} | new_record)
            yield

    @contextmanager
    def write_model(self) -> Iterator[Path]:
        """Yield a path at which to save the model, and then replace the directory's model with it atomically."""
        with write_atomically(self.path, overwrite=True, manifest_names=[MANIFEST]) as temporary_path:
            yield temporary_path

    @contextmanager
    def write_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield an empty directory for the checkpoint of `step`. Once that is complete, delete the older ones."""
        older_checkpoints = self._list_checkpoints()
        with write_atomically(self.checkpoints_path / f"{CHECKPOINT_PREFIX}{step}") as temporary_path:
            temporary_path.mkdir()
            yield temporary_path
        for checkpoint_path in older_checkpoints:
            # After the rename, a kill cannot leave a partly deleted directory that looks like a checkpoint.
            hidden_path = checkpoint_path.rename(checkpoint_path.with_name(f".{checkpoint_path.name}"))
            shutil.rmtree(hidden_path)

    def find_last_checkpoint(self) -> Path | None:
        """Return the directory of the checkpoint with the highest step, if there is one."""
        checkpoints = self._list_checkpoints()
        return checkpoints[-1] if checkpoints else None

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`, except a last one that a kill has truncated."""
        if not (self.path / METRICS_FILE).is_file():
            return []
        complete_lines = read_text(self.path / METRICS_FILE).split("\n")[:-1]
        try:
            return [json.loads(line) for line in complete_lines if line.strip()]
        except json.JSONDecodeError as error:
            raise ZooError(f"{self.path / METRICS_FILE} has a line that is not JSON: {error.doc[:60]!r}") from None

    def replace_metrics(self, history: list[dict[str, Any]]) -> None:
        """Replace the content of `metrics.jsonl` with `history`."""
        with write_atomically(self.path / METRICS_FILE, overwrite=True) as temporary_path:
            temporary_path.write_text("".join(map(_encode_metrics, history)), encoding="utf-8")

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Append one line to `metrics.jsonl`."""
        with (self.path / METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(_encode_metrics(metrics))

    def _has_visible_content(self) -> bool:
        if not self.path.is_dir():
            return self.path.exists()
        return any(not entry.name.startswith(".") for entry in self.path.iterdir())

    def _list_checkpoints(self) -> list[Path]:
        steps = {}
        for path in self.checkpoints_path.glob(f"{CHECKPOINT_PREFIX}*"):
            suffix = path.name.removeprefix(CHECKPOINT_PREFIX)
            if suffix.isdecimal():
                steps[path] = int(suffix)
        return sorted(steps, key=steps.__getitem__)


def _encode_metrics(metrics: Mapping[str, Any]) -> str:
    """Return one line of JSON, in which a non-finite value is null."""
    finite_metrics = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
    return json.dumps(finite_metrics) + "\n"
