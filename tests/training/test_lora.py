from pathlib import Path

import pytest
import torch

import zoo
from support import (
    ARITHMETIC_CORPUS,
    assert_close,
    assert_same_weights,
    build_tiny_model,
    compute_logits,
    get_losses,
    import_example,
    raises_zoo_error,
)
from support.datasets import prepare_run
from zoo.training.lora import LoRA

TOKEN_IDS = list(b"3 and 4 make")
LORA_OPTIONS = {"lora": True, "lora_rank": 2, "steps": 4, "batch_size": 4, "lr": 0.01}


@pytest.fixture
def base_directory():
    build_tiny_model().save("base")
    return "base"


def compute_weight_changes(model, base_model):
    changes = {address: tensor - base_model.tensors()[address] for address, tensor in model.tensors().items()}
    return {address: change for address, change in changes.items() if change.any()}


@pytest.mark.parametrize("adapter_only", [False, True])
def test_lora_makes_low_rank_changes_to_linear_weights_and_saves_the_trained_model(adapter_only):
    plugins = [import_example("differential-attention")]
    build_tiny_model(attention="differential", plugins=plugins).save("base")
    options = LORA_OPTIONS | {"adapter_only": adapter_only, "lora_alpha": 8}
    result = zoo.train(zoo.load("base", plugins=plugins), ARITHMETIC_CORPUS, "run", **options)
    changes = compute_weight_changes(result.model, zoo.load("base", plugins=plugins))
    assert [int(torch.linalg.matrix_rank(change, atol=1e-5)) for change in changes.values()] == [2] * 8
    assert_same_weights(zoo.load("run", plugins=plugins), result.model, 1e-6)
    assert (Path("run/model.safetensors").stat().st_size < 20_000) == adapter_only


def test_adapter_is_rejected_after_its_base_changes(base_directory):
    zoo.train(base_directory, ARITHMETIC_CORPUS, "run", adapter_only=True, **LORA_OPTIONS)
    build_tiny_model(seed=1).save(base_directory, overwrite=True)
    with raises_zoo_error("whose weights have changed"):
        zoo.load("run")


def test_adapter_on_top_of_an_adapter_opens(base_directory):
    zoo.train(base_directory, ARITHMETIC_CORPUS, "first", adapter_only=True, **LORA_OPTIONS)
    result = zoo.train("first", ARITHMETIC_CORPUS, "second", adapter_only=True, **LORA_OPTIONS)
    assert_same_weights("second", result.model, 1e-6)


def test_targets_select_layers_by_pattern(base_directory):
    result = zoo.train(base_directory, ARITHMETIC_CORPUS, lora_targets=["qkv", "decoder.1.*.down"], **LORA_OPTIONS)
    assert set(compute_weight_changes(result.model, zoo.load(base_directory))) == {
        "decoder.0.attention.0.qkv.weight",
        "decoder.1.attention.0.qkv.weight",
        "decoder.1.feedforward.0.down.weight",
    }


def test_unknown_target_lists_the_layers(base_directory):
    with raises_zoo_error('"q_proj" matches no linear layer. The blocks have: attention.0.qkv, attention.0.out'):
        zoo.train(base_directory, ARITHMETIC_CORPUS, lora_targets=["q_proj"], **LORA_OPTIONS)


def test_output_and_gradients_match_peft_with_alpha_and_dropout():
    import peft

    layer = torch.nn.Linear(8, 6)
    adapter = LoRA(layer, 2, False, scale=3.0, dropout=0.5)
    torch.nn.init.normal_(adapter.up)
    config = peft.LoraConfig(r=2, lora_alpha=6, lora_dropout=0.5, target_modules=["0"])
    peft_layer = peft.inject_adapter_in_model(config, torch.nn.Sequential(layer))[0]
    peft_layer.lora_A.default.weight.data.copy_(adapter.down)
    peft_layer.lora_B.default.weight.data.copy_(adapter.up)
    x = torch.randn(3, 5, 8)
    outputs = []
    for compute_output in (lambda: adapter.add_to(layer, (x,), layer(x)), lambda: peft_layer(x)):
        torch.manual_seed(1)
        outputs.append(compute_output())
        outputs[-1].square().sum().backward()
    assert_close(*outputs)
    assert_close(adapter.down.grad, peft_layer.lora_A.default.weight.grad, 1e-3)


@pytest.mark.parametrize(("quantizer", "adapter_only"), [("int8", False), ("int4", False), ("int4", True)])
def test_qlora_trains_over_unchanged_quantized_weights_and_saves_the_adapter_unmerged(quantizer, adapter_only):
    zoo.quantize(build_tiny_model(emb_dim=64), quantizer, data=ARITHMETIC_CORPUS, out="base")
    options = LORA_OPTIONS | {"steps": 10, "lora_alpha": 4, "adapter_only": adapter_only}
    result = zoo.train("base", ARITHMETIC_CORPUS, "run", **options)
    assert result.val_loss < get_losses(result)[0] - 0.5

    reloaded = zoo.load("run")
    base_layers = zoo.load("base").linear_layers()
    for address, layer in reloaded.linear_layers().items():
        assert torch.equal(layer.weight.words, base_layers[address].weight.words)
        assert layer.weight.up.shape[1] == 2
    assert_close(compute_logits(reloaded, TOKEN_IDS), compute_logits(result.model, TOKEN_IDS), 1e-5)
    validation_text = ARITHMETIC_CORPUS[len(ARITHMETIC_CORPUS) * 9 // 10 :]
    assert zoo.evaluate(reloaded, validation_text)["loss"] == pytest.approx(result.val_loss, abs=0.1)


def test_qlora_recomputes_activations_unless_told_otherwise():
    model = zoo.quantize(build_tiny_model(), "int8", data=ARITHMETIC_CORPUS)
    model.load_report = None
    assert prepare_run(model, ARITHMETIC_CORPUS, lora=True).options.checkpoint_activations
    setup = prepare_run(model, ARITHMETIC_CORPUS, lora=True, checkpoint_activations=False)
    assert not setup.options.checkpoint_activations
