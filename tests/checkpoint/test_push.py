"""Uploads with huggingface_hub's own client, to a stand-in on loopback."""

from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, DESIGN_PLUGIN, assert_same_weights, build_tiny_model, raises_zoo_error, run_cli


@pytest.fixture(autouse=True)
def saved_model(hub):
    build_tiny_model().save("saved")
    with hub.redirect_client():
        yield


def test_push_uploads_only_the_model_privately_with_a_card(hub):
    model = build_tiny_model(norm="dyt", plugins=[DESIGN_PLUGIN])
    model.save("custom")
    Path("custom/notes.txt").write_text("private")
    assert run_cli("push", "custom", "me/model").stdout == f"{hub.url}/me/model\n"
    assert sorted(hub.get_files("me/model")) == ["README.md", "model.safetensors", "zoo.toml"]
    assert hub.private_repo_ids == {"me/model"}
    assert DESIGN_PLUGIN.name.encode() in hub.get_files("me/model")["README.md"]
    assert_same_weights(zoo.load("me/model", plugins=[DESIGN_PLUGIN]), model)


def test_push_to_an_existing_public_repository_requires_public(hub):
    hub.publish_files("me/model", {})
    with raises_zoo_error("is public. Pass --public"):
        zoo.push("saved", "me/model", overwrite=True)
    assert hub.get_files("me/model") == {}
    zoo.push("saved", "me/model", public=True)
    assert "zoo.toml" in hub.get_files("me/model")


def test_overwrite_replaces_the_old_model_and_keeps_other_files(hub):
    Path(zoo.export(build_tiny_model(n_layers=1), "exported"), "LICENSE").write_text("text")
    hub.publish_files("me/model", Path("exported"))
    with raises_zoo_error("already has config.json"):
        zoo.push("saved", "me/model", public=True)
    zoo.push("saved", "me/model", public=True, overwrite=True)
    assert sorted(hub.get_files("me/model")) == ["LICENSE", "README.md", "model.safetensors", "zoo.toml"]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "rejected the request.*the server's explanation"),
        (401, "requires a valid token"),
        (403, "no write permission for me/model"),
        (503, "Try again later"),
    ],
)
def test_upload_error_names_its_cause(hub, status, message):
    hub.upload_error_status = status
    with raises_zoo_error(message):
        zoo.push("saved", "me/model")


def test_missing_directory_is_reported_before_any_request(hub):
    with raises_zoo_error("there is no directory out/run2"):
        zoo.push("out/run2", "me/model")
    assert hub.commits_by_branch == {}


def test_manifest_cannot_upload_a_file_outside_the_directory():
    Path("secret").write_text("text")
    manifest = Path("saved/zoo.toml")
    manifest.write_text(manifest.read_text().replace('files = ["', 'files = ["../secret", "'))
    with raises_zoo_error("lies outside"):
        zoo.push("saved", "me/model")


def test_adapter_for_a_local_base_is_not_pushed():
    zoo.train("saved", [ARITHMETIC_CORPUS], "adapter", lora=True, adapter_only=True, steps=1, batch_size=2)
    with raises_zoo_error("adapter for the local model"):
        zoo.push("adapter", "me/model")


def test_local_path_of_a_merged_adapter_is_not_uploaded(hub, tmp_path):
    model = build_tiny_model()
    model.transforms = [{"type": "lora", "base": str(tmp_path), "rank": 2, "alpha": 2.0, "dropout": 0.0}]
    model.save("tuned")
    zoo.push("tuned", "me/model")
    assert str(tmp_path).encode() not in hub.get_files("me/model")["zoo.toml"]
    assert zoo.load("me/model").transforms[0]["rank"] == 2
