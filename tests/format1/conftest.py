import shutil
from pathlib import Path

import pytest

ORIGINAL_DIRECTORY = "/data/format1"  # An adapter records the absolute path of its base model.


@pytest.fixture(autouse=True)
def copy_fixtures_to_working_directory(tmp_path):
    shutil.copytree(Path(__file__).with_name("fixtures"), tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "models" / "adapter" / "zoo.toml"
    manifest.write_text(manifest.read_text().replace(ORIGINAL_DIRECTORY, tmp_path.as_posix()))
