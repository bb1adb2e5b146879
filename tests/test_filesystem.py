import itertools
import os
import shutil
from pathlib import Path

import pytest

from support import raises_zoo_error
from zoo.filesystem import check_output_is_not_input, recover_interrupted_write, write_atomically

OLD_FILES = {"manifest": "old", "weights": "old", "obsolete": "old", "logs/notes.txt": "unrelated"}
NEW_FILES = {"manifest": "new", "weights": "new", "logs/added": "new"}
UPDATED_FILES = NEW_FILES | {"logs/notes.txt": "unrelated"}


def write_files(directory, files):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def update_directory(directory):
    with write_atomically(
        directory, overwrite=True, manifest_names=["manifest"], list_obsolete_files=lambda old, new: ["obsolete"]
    ) as temporary_path:
        write_files(temporary_path, NEW_FILES)


def test_existing_directory_and_its_open_files_survive_a_write(monkeypatch):
    write_files("out", OLD_FILES)
    monkeypatch.chdir("out")
    with Path("logs/notes.txt").open("a") as log_file:
        update_directory(".")
        log_file.write(", appended")
    assert read_files(".") == NEW_FILES | {"logs/notes.txt": "unrelated, appended"}
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "manifest", "weights"]


def test_empty_directory_is_filled_without_writing_to_its_parent(tmp_path):
    Path("mount").mkdir()
    inode = Path("mount").stat().st_ino
    with write_atomically("mount") as temporary_path:
        write_files(temporary_path, NEW_FILES)
        assert [path.name for path in tmp_path.iterdir()] == ["mount"]
    assert Path("mount").stat().st_ino == inode
    assert read_files("mount") == NEW_FILES


def test_kill_at_any_rename_leaves_no_manifest_on_a_mixture_and_is_rolled_back(monkeypatch):
    write_files("out", OLD_FILES)
    snapshots = []
    original_replace = os.replace

    def replace_and_snapshot(source, destination):
        original_replace(source, destination)
        snapshots.append(Path(shutil.copytree("out", f"snapshot-{len(snapshots)}")))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_snapshot)
        update_directory("out")
    assert len(snapshots) > len(NEW_FILES)
    for snapshot in snapshots:
        visible_files = {name: text for name, text in read_files(snapshot).items() if not name.startswith(".")}
        assert "manifest" not in visible_files or visible_files in (OLD_FILES, UPDATED_FILES)
        recover_interrupted_write(snapshot)
        assert read_files(snapshot) == OLD_FILES


@pytest.mark.parametrize("failing_call", range(7))
def test_failed_rename_restores_the_old_files(failing_call, monkeypatch):
    write_files("out", OLD_FILES)
    call_counter = itertools.count()
    original_replace = os.replace

    def replace_or_fail(source, destination):
        if next(call_counter) == failing_call:
            raise PermissionError(13, "Permission denied")
        original_replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with raises_zoo_error("Permission denied. Nothing was changed"):
        update_directory("out")
    assert read_files("out") == OLD_FILES


def test_file_created_during_the_write_is_not_replaced():
    with raises_zoo_error("already exists"), write_atomically("result.txt") as temporary_path:
        temporary_path.write_text("second")
        Path("result.txt").write_text("first")
    assert Path("result.txt").read_text() == "first"


def test_file_does_not_replace_a_directory():
    write_files("out", {"weights/notes.txt": "unrelated"})
    with raises_zoo_error("weights is a directory"):
        update_directory("out")
    assert read_files("out") == {"weights/notes.txt": "unrelated"}


def test_journal_cannot_move_files_outside_its_directory():
    write_files(".", {"secret": "text", "out/.zoo-write/journal.json": '{"moves": [["copy", "../secret"]]}'})
    with raises_zoo_error("outside"):
        recover_interrupted_write(Path("out"))
    assert Path("secret").exists()


@pytest.mark.parametrize("output", ["model", "model/../model", "link"])
def test_output_that_is_an_input_is_rejected(output):
    Path("model").mkdir()
    Path("link").symlink_to("model")
    with raises_zoo_error("is also the input model"):
        check_output_is_not_input(output, ["owner/name", "model"])


def test_output_inside_an_input_is_rejected_only_on_request():
    Path("data").mkdir()
    check_output_is_not_input("data/runs/first", ["data"])
    with raises_zoo_error("is inside the input data"):
        check_output_is_not_input("data/runs/first", ["data"], include_subdirectories=True)
