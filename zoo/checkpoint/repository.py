"""A model repository: the files of one model, in a directory or on the hub."""

from pathlib import Path
from typing import Any

from zoo.config.locations import is_hub_id
from zoo.errors import ZooError
from zoo.filesystem import read_json, recover_interrupted_write
lazy from zoo.checkpoint.hub import HubFiles  # A local model opens without importing the hub's client.
lazy from zoo.checkpoint.tensors import open_tensors


class Files:
    """A model repository. Open one with `Files.at`."""

    location: str
    """A string that opens the same files again. For the hub, it includes the commit."""

    file_name: str | None
    """The file that `location` names, for a single-file model. None if it names a whole repository."""

    is_immutable = False
    """Whether the content of a file never changes, so that a model may keep it mapped into memory."""

    def __init__(self, location: str) -> None:
        path = Path(location)
        self.location = location
        self.file_name = path.name if path.is_file() else None
        self._directory = path.parent if self.file_name else path

    def __str__(self) -> str:
        return self.location

    @staticmethod
    def open_location(location: str) -> Files:
        """Open a directory, a file, `owner/name[@revision]` or `owner/name/file[@revision]`."""
        if Path(location).exists():
            recover_interrupted_write(Path(location))
            return Files(location)
        if not is_hub_id(location):
            raise ZooError(f"there is no directory or file {location}.")
        return HubFiles(location)

    def find_file(self, *names: str) -> str | None:
        """Return the first of `names` that exists, or None. Nothing is downloaded."""
        return next((name for name in names if (self._directory / name).is_file()), None)

    def fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, downloading it if necessary. Raises `ZooError` if it is absent."""
        if not self.find_file(name):
            raise ZooError(f"{self} has no {name}.")
        return self._directory / name

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the content of the JSON file `name`, or an empty dict if it is absent."""
        return read_json(self.fetch_file(name)) if self.find_file(name) else {}

    def tensor_names(self) -> list[str]:
        """Return the names of the stored tensors. This downloads the weights."""
        return list(open_tensors(self))

    def list_names(self) -> list[str]:
        """Return the names of the top-level files."""
        return sorted(path.name for path in self._directory.iterdir() if path.is_file())

    def select_file(self, name: str) -> Files:
        """Return the single-file model `name` of this repository."""
        return Files(str(self._directory / name))

    def find_safetensors_conversion(self) -> Files | None:
        """Return a revision that has the same weights as safetensors, if the hub has converted them."""
        return None
