"""A study's output directory: `study.json`, which marks it, the tables and the report, and a directory per run."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from zoo.errors import ZooError
from zoo.filesystem import read_json, write_atomically, write_json
from zoo.model.addresses import derive_seed
from zoo.training.run_record import CHANGEABLE_OPTIONS, RunRecord, list_record_differences
from zoo.training.setup import Setup

MARKER_FILE = "study.json"
FORMAT = 1


class StudyDirectory:
    """Finds the stored run for a set of settings, so that a study can be resumed and extended.

    Raises:
        ZooError: `path` has other content than a study.
    """

    def __init__(self, path: str | Path | None) -> None:
        self.path = Path(path or ".").expanduser().absolute()
        self._stored_runs: dict[str, list[tuple[Path, RunRecord]]] = defaultdict(list)
        if path is not None:
            self._check_is_empty_or_study()
            for record_file in sorted(self.path.glob("runs/*/run.json")):
                record = read_json(record_file)
                self._stored_runs[_create_index_key(record)].append((record_file.parent, record))

    def write_marker(self, arm_names: list[str]) -> None:
        self._check_is_empty_or_study()  # Something else may have written there while the arms were being planned.
        with write_atomically(self.path / MARKER_FILE, overwrite=True) as temporary_path:
            write_json(temporary_path, {"format": FORMAT, "arms": arm_names})

    def locate_run(self, record: RunRecord, setup: Setup) -> Path:
        """Return the directory of the stored run that matches `record`, or else a new one.

        Runs are matched by their records and not by name, because a later release may add keys to the record.
        """
        for directory, stored_record in self._stored_runs[_create_index_key(record)]:
            if list_record_differences(stored_record, record, setup.model, setup.options):
                continue
            has_same_tokens = "tokens_version" in stored_record or setup.describe_format1_mismatch() is None
            if has_same_tokens:
                return directory
        identity = {key: value for key, value in record.items() if key not in ("name", "data_from", "options")}
        identity["options"] = {key: value for key, value in record["options"].items() if key not in CHANGEABLE_OPTIONS}
        name = derive_seed(json.dumps(identity, sort_keys=True), _create_index_key(record))
        return self.path / "runs" / f"{name:014x}"

    def _check_is_empty_or_study(self) -> None:
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        marker = self._read_marker()
        if not isinstance(marker.get("format"), int) or not isinstance(marker.get("arms"), list):
            raise ZooError(f"{self.path} already exists, and is not a study. Choose another output directory.")
        if marker["format"] != FORMAT:
            raise ZooError(f"{self.path} has a study in format {marker['format']}. Upgrade gpt-zoo.")

    def _read_marker(self) -> dict[str, Any]:
        try:
            return read_json(self.path / MARKER_FILE)
        except ZooError:
            return {}


def _create_index_key(record: RunRecord) -> str:
    """Return what two matching runs share exactly. Unlike for resuming, their length must match too."""
    options = record["options"]
    return json.dumps([record["weights"], options["seed"], options["lr"], options["steps"], options["patience"]])
