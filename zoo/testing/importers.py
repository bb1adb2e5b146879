"""Checks of importers."""

import tempfile
from pathlib import Path

from zoo.checkpoint.repository import Files
from zoo.errors import ZooError
from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest


def rejects_a_damaged_file(part: PartUnderTest) -> None:
    """The importer raises `ZooError` for an empty file, and for one in another format."""
    importer = part.create_instance({})
    for content in (b"", b"This is not a model.\n"):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model")
            path.write_bytes(content)
            try:
                importer.read_checkpoint(Files(str(path)), part.registry)
            except ZooError:
                continue
        assert_true(False, f"It accepted a file that holds {content!r}. Raise zoo.ZooError for it.")
