"""The base class of the `importer` kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.interfaces.aliases import Files
from zoo.interfaces.formats import Family
from zoo.registry.registry import Registry


@dataclass(frozen=True)
class ImportedCheckpoint:
    """What an importer found in a file."""

    variant: dict[str, Any]
    """The variant's table, whose keys may be dotted. The location "." is the file itself."""

    tensors: Mapping[str, Callable[[], Any]]
    """For each stored name, a function that reads the tensor."""

    family: Family | None = None
    """Its `stored` maps each address to names in `tensors`, and may read a linear or embedding weight as a
    `zoo.Packed`. With None, the names are addresses."""

    model_type: str | None = None
    """The hub model type that the file corresponds to, which an export then prefers."""

    transforms: Sequence[dict[str, Any]] = ()
    """Becomes `model.transforms`. It includes `{"type": "quantized"}` if any weight is a `zoo.Packed`."""

    notes: Sequence[str] = ()
    """Sentences for the load report, about anything in the file that is not applied."""


class Importer:
    """Reads a single-file model in another tool's format. It is registered under the file's extension."""

    def read_checkpoint(self, files: Files, registry: Registry) -> ImportedCheckpoint:
        """Describe the model in `files.fetch_file(files.file_name)` without reading its weights.

        Raises:
            ZooError: If the file is damaged, or holds anything that the returned variant would not compute.
        """
        raise NotImplementedError
