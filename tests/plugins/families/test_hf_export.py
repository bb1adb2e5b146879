"""The hf export keeps the architecture and the generation settings, or fails."""

import json

import pytest
import transformers

import zoo
from support import SEQ2SEQ, build_tiny_model, raises_zoo_error
from support.families import create_checkpoint

LLAMA = {"norm": "rmsnorm", "position": "rotary", "feedforward": "gated", "activation": "silu", "bias": False}


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def test_export_keeps_suppressed_tokens_and_stop_tokens():
    generation = {"logit_bias": {"7": -float("inf")}, "stop_tokens": [10, 46]}
    config = transformers.GenerationConfig.from_pretrained(zoo.export(build_tiny_model(generation=generation), "out"))
    assert config.suppress_tokens == [7]
    assert {10, 46} <= set(config.eos_token_id)


def test_export_keeps_the_tokenizer_length_limit():
    assert transformers.AutoTokenizer.from_pretrained(zoo.export(build_tiny_model(), "out")).model_max_length == 64


def test_export_prefers_the_source_family(tmp_path):
    create_checkpoint("phi3", tmp_path / "phi3")  # Without LongRoPE, Llama expresses it too.
    assert read_config(zoo.export(tmp_path / "phi3", "out"))["model_type"] == "phi3"


@pytest.mark.parametrize(
    ("overrides", "model_type"),
    [
        ({"head.multiplier": 0.5}, "granite"),
        ({"layers.1.position": "none"}, "smollm3"),
        ({"block": "output_norm", "attention.qk_norm": "projection"}, "olmo2"),
        ({"n_heads": 3, "head_dim": 8}, "mistral"),
    ],
)
def test_export_finds_the_family_of_an_assembled_model(overrides, model_type):
    assert read_config(zoo.export(build_tiny_model(**LLAMA | overrides), "out"))["model_type"] == model_type


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (LLAMA | {"head.softcap": 3.0}, "softcap = 3.0"),
        (LLAMA | {"stack": "unet"}, 'the stack "unet"'),
        (LLAMA | {"layers.1.position.base": 50.0}, "base = 50.0|sink"),
        (SEQ2SEQ | {"position": "rotary"}, 'the position "rotary"'),
    ],
)
def test_export_rejects_a_model_that_no_family_expresses(overrides, message):
    with raises_zoo_error(message):
        zoo.export(build_tiny_model(**overrides), "out")


def test_export_rejects_reordered_layers_that_depend_on_their_index(tmp_path):
    create_checkpoint("gemma4_text", tmp_path / "gemma", layer_types=["full_attention"] * 2)
    with raises_zoo_error("depends on its layer index"):
        zoo.export(zoo.load(tmp_path / "gemma", keep_layers=[1, 0]), "out")
