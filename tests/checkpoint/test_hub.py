"""Downloads with huggingface_hub's own client, from a stand-in on loopback."""

import io
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import zoo
from support import assert_same_weights, build_tiny_model, raises_zoo_error
from support.hub import CONVERSION_BRANCH


@pytest.fixture(autouse=True)
def redirected_client(hub):
    with hub.redirect_client():
        yield


@pytest.fixture
def model_files():
    return {path.name: path.read_bytes() for path in zoo.export(build_tiny_model(), "exported").iterdir()}


def convert_to_pickle(model_files):
    buffer = io.BytesIO()
    torch.save(load(model_files["model.safetensors"]), buffer)
    other_files = {name: content for name, content in model_files.items() if name != "model.safetensors"}
    return other_files | {"pytorch_model.bin": buffer.getvalue()}


def test_only_required_files_are_downloaded_from_one_commit(hub, model_files):
    commit = hub.publish_files("me/tiny", model_files | {"model.onnx": b"large"})
    assert zoo.load("me/tiny").tokenizer.encode("a") == [97]
    download_paths = [path for path in hub.request_paths if "/resolve/" in path]
    assert download_paths
    assert all(commit in path and "onnx" not in path for path in download_paths)


def test_cached_commit_loads_with_no_request(hub, model_files):
    commit = hub.publish_files("me/tiny", model_files)
    zoo.load("me/tiny").generate("a", max_new_tokens=1)
    hub.request_paths.clear()
    zoo.load("me/tiny", revision=commit).generate("a", max_new_tokens=1)
    assert hub.request_paths == []


@pytest.mark.parametrize("delete_cache", [False, True])
def test_id_without_revision_loads_the_newest_commit(hub, model_files, delete_cache):
    hub.publish_files("me/tiny", model_files)
    zoo.load("me/tiny")
    commit = hub.publish_files("me/tiny", zoo.export(build_tiny_model(n_layers=1), "second"))
    if delete_cache:
        shutil.rmtree(hub.home_directory / "models")
    assert zoo.load("me/tiny").variant["n_layers"] == 1
    assert (hub.home_directory / "models/models--me--tiny/refs/main").read_text() == commit


@pytest.mark.parametrize("deleted_cache", ["assets", "models/models--me--tiny/refs"])
def test_id_without_revision_loads_from_the_cache_when_offline(hub, model_files, deleted_cache):
    hub.publish_files("me/tiny", model_files)
    zoo.load("me/tiny")
    hub.stop_server()
    shutil.rmtree(hub.home_directory / deleted_cache)
    assert_same_weights(zoo.load("me/tiny"), build_tiny_model())


def test_revision_selects_its_files(hub, model_files):
    hub.publish_files("me/tiny", {"config.json": b"{}"})
    hub.publish_files("me/tiny", model_files, branch="v2")
    assert_same_weights(zoo.load("me/tiny", revision="v2"), build_tiny_model())
    with raises_zoo_error("no such revision"):
        zoo.outline("me/tiny@v3")


def test_unknown_id_suggests_logging_in():
    with raises_zoo_error('no model "me/absent".*hf auth login'):
        zoo.load("me/absent")


def test_missing_directory_gets_no_login_advice():
    Path("out").mkdir()
    with raises_zoo_error("there is no directory or file out/run2") as error:
        zoo.load("out/run2")
    assert "login" not in str(error.value)


def test_gated_model_names_its_terms(hub, model_files):
    hub.publish_files("me/gated", model_files)
    hub.gated_repo_ids.add("me/gated")
    with raises_zoo_error("me/gated is gated"):
        zoo.load("me/gated")


def test_uncached_variant_can_be_outlined_but_not_loaded_offline(hub):
    hub.stop_server()
    assert zoo.outline("gpt2-xl").variant["n_layers"] == 48
    with raises_zoo_error("cannot reach the hub"):
        zoo.load("gpt2")


def test_pickle_is_read_only_if_allowed(hub, model_files):
    hub.publish_files("me/old", convert_to_pickle(model_files))
    with raises_zoo_error("--allow-pickle"):
        zoo.load("me/old")
    assert_same_weights(zoo.load("me/old", allow_pickle=True), build_tiny_model())


def test_safetensors_conversion_replaces_a_pickle(hub, model_files):
    hub.publish_files("me/converted", convert_to_pickle(model_files))
    hub.publish_files("me/converted", model_files, branch=CONVERSION_BRANCH)
    assert_same_weights(zoo.load("me/converted"), build_tiny_model())


def test_command_downloads_with_a_very_large_etag_timeout(hub, model_files):
    hub.publish_files("me/tiny", model_files)
    arguments = ["generate", "me/tiny", "abc", "--max-new-tokens", 5, "--json"]
    result = hub.run_command(*arguments, HF_HUB_ETAG_TIMEOUT="1500000000")
    assert str(build_tiny_model().generate("abc", max_new_tokens=5).token_ids) in result.stdout, result.stderr
