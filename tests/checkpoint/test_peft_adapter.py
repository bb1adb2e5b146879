"""Adapters give PEFT's logits in both directions."""

import json
from pathlib import Path

import peft
import pytest
import torch

import zoo
from support import assert_close, oracle, raises_zoo_error, run_cli

TOKEN_IDS = torch.tensor([[1, 5, 2, 9, 3, 7]])
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
CONFIGS = {
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},  # separate q, k and v
    "gpt2": {},  # fused and transposed
    "gpt_neox": {"intermediate_size": 48},  # fused, and interleaved by head
    "phi3": {"intermediate_size": 48, "num_key_value_heads": 2},  # fused q/k/v and gate/up
}
TRAINING_TEXT = " ".join(str(number * 7 % 61) for number in range(600))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def create_base_model(model_type, **overrides):
    return oracle.create_random_model(model_type, "base", **SIZES | SPECIAL_IDS | CONFIGS[model_type] | overrides)


def save_random_adapter(model_type, base_overrides=None, **options):
    """Return the logits of a PEFT model whose trained tensors are all random, after saving its adapter."""
    create_base_model(model_type, **base_overrides or {})
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    peft_model = peft.get_peft_model(oracle.open_model("base"), config).eval()
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    peft_model.save_pretrained("adapter")
    return peft_model(TOKEN_IDS).logits


def compute_peft_logits(adapter_directory):
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter_directory).eval()(TOKEN_IDS).logits


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *((model_type, {}) for model_type in CONFIGS),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True}),
        ("gpt2", {"use_dora": True, "bias": "lora_only"}),
    ],
    ids=str,
)
def test_loaded_adapter_gives_the_logits_of_peft(model_type, options):
    expected = save_random_adapter(model_type, **options)
    assert_close(zoo.load("adapter")(TOKEN_IDS), expected)


def test_adapter_beside_its_base_weights_is_applied():
    expected = save_random_adapter("llama")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        Path("adapter", name).rename(Path("base", name))
    assert_close(zoo.load("base")(TOKEN_IDS), expected)


@pytest.mark.parametrize(
    "setting",
    [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"lora_bias": True}, {"future_setting": 1}],
    ids=str,
)
def test_setting_that_merging_cannot_reproduce_is_rejected(setting):
    save_random_adapter("llama")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with raises_zoo_error(next(iter(setting))):
        zoo.load("adapter")


def test_adapter_that_unties_the_embeddings_is_rejected():
    save_random_adapter("llama", {"tie_word_embeddings": True}, target_modules=["lm_head"])
    with raises_zoo_error("its base model ties them"):
        zoo.load("adapter")


@pytest.mark.parametrize(("model_type", "adapter_only"), [*((name, False) for name in CONFIGS), ("llama", True)])
def test_exported_adapter_gives_our_logits_in_peft(model_type, adapter_only):
    create_base_model(model_type)
    options = {"lora_rank": 3, "lora_alpha": 6, "adapter_only": adapter_only, "steps": 3, "block_size": 16, "lr": 0.02}
    expected = zoo.train("base", [{"text": TRAINING_TEXT}], "run", lora=True, **options).model(TOKEN_IDS)
    assert (expected - zoo.load("base")(TOKEN_IDS)).abs().max() > 0.05
    result = run_cli("export", "run", "--format", "peft", "--out", "adapter")
    assert result.exit_code == 0, result.output
    assert_close(compute_peft_logits("adapter"), expected)
    assert_close(zoo.load("adapter")(TOKEN_IDS), expected)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3, 6)


def test_loaded_adapter_can_be_exported_again():
    expected = save_random_adapter("llama", target_modules=["q_proj", "v_proj"])
    zoo.export("adapter", "again", "peft")
    assert_close(compute_peft_logits("again"), expected)


def test_export_rejects_changes_that_are_not_low_rank():
    save_random_adapter("llama")
    model = zoo.load("adapter")
    model.tensors()["decoder.0.attention.0.out.weight"].data += 0.01 * torch.randn(32, 32)
    with raises_zoo_error("o_proj.weight from the base model has a rank above 4"):
        zoo.export(model, "again", "peft")
    with raises_zoo_error("no record of LoRA training"):
        zoo.export("base", "again", "peft")
