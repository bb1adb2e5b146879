import shutil
from pathlib import Path

import psutil
import pytest
import torch

import zoo
from support import (
    ARITHMETIC_CORPUS,
    assert_close,
    assert_same_weights,
    build_tiny_model,
    compute_logits,
    raises_zoo_error,
)
from support.gguf import LLAMA_PARTS
from zoo.pretrained.loading import load_deferred
from zoo.quantization.compact_weight import CompactWeight

TOKEN_IDS = [5, 200, 17, 17, 3]


def list_compact_addresses(model):
    return [address for address, tensor in model.tensors().items() if isinstance(tensor, CompactWeight)]


@pytest.mark.parametrize(
    ("overrides", "stored_dtype"), [({}, torch.float16), (LLAMA_PARTS | {"head": "linear"}, torch.bfloat16)]
)
def test_auto_keeps_matrices_in_16_bits_and_gives_the_float32_results(overrides, stored_dtype):
    zoo.export(build_tiny_model(**overrides).to(stored_dtype), "exported")
    reference = zoo.load("exported")
    model = zoo.load("exported", weight_dtype="auto")
    assert list_compact_addresses(reference) == []
    assert {"embedding.weight", *(f"{address}.weight" for address in model.linear_layers())} <= {
        *list_compact_addresses(model)
    }
    assert model.embedding.weight.stored.dtype == stored_dtype
    assert model.dtype == torch.float32
    assert_close(compute_logits(model, TOKEN_IDS), compute_logits(reference, TOKEN_IDS), 1e-5)
    assert model.generate("a", max_new_tokens=20).token_ids == reference.generate("a", max_new_tokens=20).token_ids


@pytest.mark.parametrize(("stored_dtype", "dtype"), [(torch.float32, "float32"), (torch.float16, "bfloat16")])
def test_auto_has_no_effect_on_float32_weights_or_with_another_dtype(stored_dtype, dtype):
    build_tiny_model().to(stored_dtype).save("saved")
    model = zoo.load("saved", weight_dtype="auto", dtype=dtype)
    assert list_compact_addresses(model) == []
    assert_same_weights(model, zoo.load("saved", dtype=dtype))


@pytest.mark.parametrize("output_format", [None, "hf", "gguf"])
def test_auto_model_saves_and_exports_its_values(output_format):
    build_tiny_model().bfloat16().save("saved")
    model = zoo.load("saved", weight_dtype="auto")
    if output_format is None:
        model.save("copy.gguf")
    else:
        zoo.export(model, "copy.gguf", output_format)
    assert_same_weights("copy.gguf", "saved")
    assert list_compact_addresses(model)


def test_auto_model_is_independent_of_its_local_file():
    build_tiny_model().bfloat16().save("saved")
    zoo.build("saved", dtype="bfloat16").save("other")
    model = zoo.load("saved", weight_dtype="auto")
    expected_logits = compute_logits(model, TOKEN_IDS)
    shutil.copyfile("other/model.safetensors", "saved/model.safetensors")
    assert torch.equal(compute_logits(model, TOKEN_IDS), expected_logits)


def test_other_weight_dtype_is_rejected():
    with raises_zoo_error('weight_dtype must be "auto" or None'):
        zoo.load("gpt-tiny", weight_dtype="int8")


@pytest.mark.parametrize(("from_scratch", "open_model"), [(False, zoo.load), (True, zoo.build)])
def test_deferred_weights_filled_in_parts_equal_those_filled_at_once(from_scratch, open_model):
    build_tiny_model().save("saved")
    deferred = load_deferred("saved", from_scratch=from_scratch, seed=3, feedforward="gated")
    deferred.fill_weights(lambda address: address.startswith("decoder.1."))
    deferred.fill_weights(lambda address: not address.startswith("decoder.1."))
    assert_same_weights(deferred.model, open_model("saved", seed=3, feedforward="gated"))


HIDING_PLUGIN = """
import zoo

class Identity(zoo.Activation):
    def forward(self, x):
        return x

@zoo.hookimpl
def zoo_register(registry):
    registry.add("activation", "relu", Identity)
"""


@pytest.mark.parametrize("write_model", [zoo.save, zoo.export])
def test_checkpoint_of_a_built_in_part_does_not_load_with_a_plugin_part_of_that_name(write_model):
    Path("hiding.py").write_text(HIDING_PLUGIN)
    write_model(build_tiny_model(activation="relu"), "built_in")
    with raises_zoo_error('needs the built-in activation "relu".*--disable-plugin hiding.py'):
        zoo.load("built_in", plugins=["hiding.py"])
    build_tiny_model(activation="relu", plugins=["hiding.py"]).save("custom")
    assert zoo.load("custom", plugins=["hiding.py"]).variant["activation"].plugin == "hiding.py"


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_auto_maps_a_hub_model_and_never_writes_to_the_cache(stored_dtype, hub):
    zoo.export(build_tiny_model(**LLAMA_PARTS).to(stored_dtype), "exported")
    hub.publish_files("me/tiny", Path("exported"))
    with hub.redirect_client():
        model = zoo.load("me/tiny", weight_dtype="auto")
        assert any(str(hub.home_directory) in mapping.path for mapping in psutil.Process().memory_maps())
        assert_close(compute_logits(model, TOKEN_IDS), compute_logits(zoo.load("exported"), TOKEN_IDS), 1e-5)
        model.save("saved")
        zoo.train(model, [ARITHMETIC_CORPUS], steps=1, batch_size=2)
        assert_same_weights("me/tiny", "exported")
    assert_same_weights("saved", "exported")
