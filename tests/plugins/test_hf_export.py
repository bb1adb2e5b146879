"""The hf exporter, checked by opening its output with transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import zoo
from support import DESIGN_PLUGIN, assert_close, build_tiny_model, compute_logits, oracle, raises_zoo_error, require_hub
from support.gguf import LLAMA_PARTS, SAMPLE_TEXT
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer


@pytest.mark.parametrize(
    ("overrides", "model_type"),
    [
        ({}, "gpt2"),
        ({"qkv_bias": False, "head": "linear"}, "gpt2"),
        ({"block": "post_ln"}, "openai-gpt"),
        ({"position": "rotary"}, "gpt_neox"),
        (LLAMA_PARTS, "llama"),
        (LLAMA_PARTS | {"attention.window": 4}, "mistral"),
    ],
)
def test_assembled_model_opens_in_transformers_with_its_tokenizer(overrides, model_type):
    model = build_tiny_model(**overrides)
    reference = oracle.open_model(zoo.export(model, "out", "hf"))
    token_ids = transformers.AutoTokenizer.from_pretrained("out")(SAMPLE_TEXT).input_ids
    assert reference.config.model_type == model_type
    assert token_ids == model.tokenizer.encode(SAMPLE_TEXT)
    assert_close(reference(torch.tensor([token_ids])).logits, compute_logits(model, token_ids))


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"norm": "dyt"}, 'the norm "dyt"'),
        ({"block": "scaled"}, 'the block "scaled"'),
        ({"position": "sinusoidal"}, 'the position "sinusoidal"'),
        ({"layers.1.activation": "relu"}, 'the activation "relu"'),
        ({"layers.1.n_heads": 2}, "n_heads 2"),
        ({"attention.window": 4}, "window = 4|scale"),
        ({"final_norm": False}, "final_norm|offset"),
    ],
)
def test_variant_that_no_family_expresses_is_rejected(overrides, difference, tmp_path):
    with raises_zoo_error(difference):
        zoo.export(build_tiny_model(plugins=[DESIGN_PLUGIN], **overrides), "out", "hf")
    assert not list(tmp_path.iterdir())


def test_gpt2_export_has_its_tokenizer_and_generation_defaults():
    require_hub()
    model = zoo.load("gpt2", keep_layers=[0], generation={"beams": 2, "max_new_tokens": 5})
    reference = oracle.open_model(zoo.export(model, "out", "hf"))
    text = SAMPLE_TEXT + "<|endoftext|>"
    token_ids = transformers.AutoTokenizer.from_pretrained("out")(text).input_ids
    assert token_ids == model.tokenizer.encode(text)
    assert oracle.generate_ids(reference, token_ids) == [model.generate(token_ids).token_ids]


def test_model_max_length_survives_saving_and_export():
    tokenizer = write_llama_tokenizer("llama", model_max_length=48)
    build_tiny_model(vocab_size=LLAMA_VOCAB_SIZE, tokenizer=tokenizer).save("saved")
    assert transformers.AutoTokenizer.from_pretrained(zoo.export("saved", "out")).model_max_length == 48


def test_character_model_trained_on_pairs_exports_its_eos_id():
    rows = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(40)]
    model = zoo.train(build_tiny_model(tokenizer="chars"), rows, steps=1, batch_size=2).model
    (stop_token_id,) = model.variant.generation["stop_tokens"]
    zoo.export(model, "out")
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("out", name).read_text())["eos_token_id"] in (stop_token_id, [stop_token_id])
