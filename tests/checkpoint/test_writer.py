import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

import zoo
from support import (
    DESIGN_PLUGIN,
    HELLO,
    assert_same_weights,
    build_tiny_model,
    compute_logits,
    raises_zoo_error,
    require_hub,
    run_python,
)
from support.three_parts import DynamicTanh


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_saved_model_opens_in_a_new_process_with_no_network_and_no_cache(tmp_path):
    require_hub()
    model = zoo.load("gpt2", keep_layers=[0], activation="relu")
    model.save("saved")
    code = "import zoo; print(zoo.load('saved').generate('Hello, my name is', max_new_tokens=5).token_ids)"
    result = run_python("-c", code, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")})
    assert result.stdout.strip() == str(model.generate(HELLO, max_new_tokens=5).token_ids)


def test_changed_defaults_do_not_change_a_saved_model():
    model = build_tiny_model()
    model.save("saved")
    registry = zoo.Registry()
    registry.catalog.defaults |= {"activation": "relu", "norm": "rmsnorm", "block": "post_ln"}
    assert torch.equal(compute_logits(zoo.load("saved", registry=registry), [1, 2]), compute_logits(model, [1, 2]))


def test_missing_plugin_is_named_and_not_imported():
    build_tiny_model(norm="dyt", plugins=[DESIGN_PLUGIN]).save("saved")
    with raises_zoo_error(f"the plugins {DESIGN_PLUGIN.name}"):
        zoo.load("saved")


def test_class_from_python_must_be_passed_again():
    model = build_tiny_model(norm={"type": DynamicTanh, "alpha": 0.25})
    model.save("saved")
    with raises_zoo_error("norm=DynamicTanh"):
        zoo.load("saved")
    assert zoo.load("saved", norm=DynamicTanh).variant.stacks == model.variant.stacks


def test_existing_model_is_replaced_only_with_overwrite():
    build_tiny_model().save("saved")
    with raises_zoo_error("already exists"):
        build_tiny_model(n_layers=1).save("saved")
    build_tiny_model(n_layers=1).save("saved", overwrite=True)
    assert zoo.load("saved").variant["n_layers"] == 1


@pytest.mark.parametrize("write_old_model", [zoo.save, zoo.export])
def test_overwrite_deletes_the_files_of_the_old_model_and_no_others(write_old_model):
    write_old_model(build_tiny_model(tokenizer="chars"), "saved")
    Path("saved/notes.txt").write_text("unrelated")
    build_tiny_model().save("saved", overwrite=True)
    assert list_names("saved") == ["model.safetensors", "notes.txt", "zoo.toml"]


def test_export_over_a_saved_model_removes_its_manifest():
    build_tiny_model().save("saved")
    zoo.export(build_tiny_model(n_layers=1), "saved", overwrite=True)
    assert zoo.load("saved").variant["n_layers"] == 1


def test_unrelated_config_file_survives_an_overwrite():
    Path("config.json").write_text('{"theme": "dark"}')
    build_tiny_model().save(".", overwrite=True)
    build_tiny_model().save(".", overwrite=True)
    assert list_names(".") == ["config.json", "model.safetensors", "zoo.toml"]


def test_old_model_loads_after_a_kill_at_any_point_of_an_overwrite(monkeypatch):
    old_model = build_tiny_model()
    old_model.save("saved")
    snapshots = []
    original_replace = os.replace

    def replace_and_snapshot(source, destination):
        original_replace(source, destination)
        snapshots.append(shutil.copytree("saved", f"snapshot-{len(snapshots)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_snapshot)
        build_tiny_model(n_layers=1).save("saved", overwrite=True)
    assert len(snapshots) >= 4
    for snapshot in snapshots:
        assert_same_weights(zoo.load(snapshot), old_model)


def test_full_disk_leaves_the_old_model_unchanged():
    build_tiny_model(n_layers=1).save("saved")
    model = build_tiny_model()
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with raises_zoo_error("cannot write.*Nothing was changed"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, original_limits[1]))
            model.save("saved", overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
            signal.signal(signal.SIGXFSZ, original_handler)
    assert zoo.load("saved").variant["n_layers"] == 1
    assert list_names("saved") == ["model.safetensors", "zoo.toml"]


def test_model_with_a_replaced_module_is_not_saved():
    model = build_tiny_model()
    model.decoder.blocks[0].feedforward.activation = torch.nn.Tanh()
    with raises_zoo_error("activation changed after assembly"):
        model.save("saved")


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_packed_weight_of_any_bit_width_loads_again(bits):
    model = build_tiny_model()
    for address, layer in model.linear_layers().items():
        model.set_weight(f"{address}.weight", zoo.Packed.nearest(layer.weight, bits))
    model.save("saved")
    assert torch.equal(compute_logits(zoo.load("saved"), [1, 2]), compute_logits(model, [1, 2]))
