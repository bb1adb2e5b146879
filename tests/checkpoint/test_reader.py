import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import zoo
from support import build_tiny_model, raises_zoo_error
from zoo.checkpoint.tensors import open_tensors


@pytest.mark.parametrize(
    ("damage_weights", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated or damaged"),
        (lambda path: path.unlink(), "has no model.safetensors"),
        (lambda path: save_file(dict(list(load_file(path).items())[1:]), path), "lacks decoder"),
        (lambda path: save_file(load_file(path) | {"extra": torch.ones(1)}, path), "holds extra"),
        (lambda path: path.with_name("zoo.toml").write_text("format = 99"), "format 99.*Upgrade"),
    ],
)
def test_damaged_directory_names_the_cause(damage_weights, message):
    build_tiny_model().save("saved")
    damage_weights(Path("saved/model.safetensors"))
    with raises_zoo_error(message):
        zoo.load("saved")


def test_code_in_a_pickle_is_not_run():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    zoo.export(build_tiny_model(), "exported")
    Path("exported/model.safetensors").unlink()
    torch.save({"wte.weight": Payload()}, "exported/pytorch_model.bin")
    with raises_zoo_error("holds more than named tensors"):
        zoo.load("exported", allow_pickle=True)
    assert not Path("executed").exists()


def test_weights_replaced_during_a_load_are_not_mixed():
    build_tiny_model().save("saved")
    tensors = open_tensors(zoo.Files.open_location("saved"))
    build_tiny_model(n_layers=1).save("saved", overwrite=True)
    with raises_zoo_error("was replaced while it was being read"):
        tensors["embedding.weight"]()


@pytest.mark.parametrize(
    ("path", "description"),
    [
        ("ckpt.pt", "a PyTorch pickle"),
        ("out/ckpt.pt", "a PyTorch pickle"),
        ("out/model.safetensors", "a file of weights"),
    ],
)
def test_unsupported_file_is_described_and_not_requested_from_the_hub(path, description, hub):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(b"content")
    with hub.redirect_client(), raises_zoo_error(f"is {description}.*opens a .gguf file, a directory"):
        zoo.load(path)
    assert hub.request_paths == []
