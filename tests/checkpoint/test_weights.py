import peft
import pytest
import torch

import zoo
from support import assert_close, assert_same_weights, build_tiny_model, compute_logits, oracle, raises_zoo_error
from zoo.checkpoint.weights import build_adapter_transform
from zoo.checkpoint.writer import save_as

ADDRESS = "decoder.0.feedforward.0.up.weight"


def save_adapter(base, output, **options):
    """Save a random adapter for the model at `base`, and return the merged model."""
    model = zoo.load(base)
    weight = model.tensors()[ADDRESS]
    up = torch.randn(weight.shape[0], 2)
    down = torch.randn(2, weight.shape[1])
    save_as(model, output, {f"{ADDRESS}.up": up, f"{ADDRESS}.down": down}, [build_adapter_transform(model)], **options)
    weight.data += up @ down
    return model


@pytest.fixture(autouse=True)
def base_model():
    build_tiny_model().save("base")


def test_adapter_on_top_of_adapters_loads():
    save_adapter("base", "first")
    save_adapter("first", "second")
    expected_model = save_adapter("second", "third")
    assert_same_weights(zoo.load("third"), expected_model, atol=1e-6)


@pytest.mark.parametrize("changed_directory", ["base", "first"])
def test_change_anywhere_in_the_chain_is_detected(changed_directory):
    save_adapter("base", "first")
    save_adapter("first", "second")
    zoo.build("base", seed=1).save(changed_directory, overwrite=True)
    with raises_zoo_error("whose weights have changed"):
        zoo.load("second")


def test_adapter_cannot_refer_to_weights_that_were_edited_after_loading():
    model = zoo.load("base")
    model.tensors()[ADDRESS].data += 1
    with raises_zoo_error(f"{ADDRESS} differs"):
        build_adapter_transform(model)


def test_adapter_does_not_overwrite_its_base():
    save_adapter("base", "first")
    with raises_zoo_error("is also the input"):
        save_adapter("first", "base", overwrite=True)


@pytest.mark.parametrize("adapter_directory", ["exported", "peft"])
def test_peft_adapter_is_applied_beside_or_apart_from_its_base(adapter_directory):
    reference = oracle.open_model(zoo.export("base", "exported"))
    config = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    reference = peft.get_peft_model(reference, config).eval()
    reference.save_pretrained(adapter_directory)
    expected_logits = reference(torch.tensor([[1, 2, 3]])).logits
    assert_close(compute_logits(zoo.load(adapter_directory), [1, 2, 3]), expected_logits)
    expected_model = save_adapter(adapter_directory, "stacked")
    assert_same_weights(zoo.load("stacked"), expected_model, atol=1e-6)
