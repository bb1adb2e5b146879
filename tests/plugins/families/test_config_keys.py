"""No config value that changes the logits is ignored."""

import dataclasses
import re

import pytest
import torch
import transformers

import zoo
from support import assert_close, compute_logits, raises_zoo_error
from support.families import MODEL_TYPES, compute_reference_logits, create_checkpoint, create_family, edit_config

IDS = list(range(3, 23))
# Token ids belong to the tokenizer. The others affect only initialization, caching or a classifier.
HARMLESS_EVERYWHERE = re.compile(r".*_token_id|initializer_(range|factor)|init_std|use_cache|classifier_dropout")
TEXT_MODEL_TYPES = [model_type for model_type in MODEL_TYPES if create_family(model_type).export_types is None]


def get_config_fields(model_type):
    generic_names = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    fields = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    return {field.name: field.default for field in fields if field.name not in generic_names}


def assert_matches_reference(directory, reference):
    assert_close(compute_logits(zoo.load(directory), IDS), compute_reference_logits(reference, torch.tensor([IDS])))


@pytest.mark.parametrize("model_type", TEXT_MODEL_TYPES)
def test_config_class_keys_are_read_required_or_harmless(model_type):
    family = create_family(model_type)
    known = {*family.get_defaults(), *family.requires, *family.harmless, *family.config_aliases}
    names = {*get_config_fields(model_type), *transformers.CONFIG_MAPPING[model_type].attribute_map}
    assert [name for name in sorted(names - known) if not HARMLESS_EVERYWHERE.fullmatch(name)] == []


@pytest.mark.parametrize("model_type", TEXT_MODEL_TYPES)
def test_defaults_equal_those_of_the_config_class(model_type):
    family = create_family(model_type)
    defaults = family.get_defaults() | family.requires
    expected = get_config_fields(model_type)
    names = defaults.keys() & expected.keys()
    assert {name: defaults[name] or None for name in names} == {name: expected[name] or None for name in names}


def test_mistral_applies_layer_types(tmp_path):
    reference = create_checkpoint(
        "mistral", tmp_path, sliding_window=4, layer_types=["full_attention", "sliding_attention"]
    )
    assert_matches_reference(tmp_path, reference)


def test_dynamic_rope_matches_past_the_trained_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 2.0}
    assert_matches_reference(
        tmp_path, create_checkpoint("llama", tmp_path, max_position_embeddings=8, rope_parameters=rope)
    )


@pytest.mark.parametrize(
    ("model_type", "config_values"),
    [
        ("llama", {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 3}}),
        ("gpt_neox", {"rotary_emb_base": 300, "rotary_pct": 0.5}),
        ("stablelm", {"rope_theta": 300, "partial_rotary_factor": 0.5}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 8,
                "rope_scaling": {"type": "su", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 3.0, 4.0]},
            },
        ),
        (
            "gemma3_text",
            {
                "rope_theta": 900,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "layer_types": ...,
                "sliding_window_pattern": 2,
            },
        ),
        ("gemma4_text", {"per_layer_config": ..., "global_head_dim": 16}),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 4}),
        ("gpt2", {"n_head": ..., "num_attention_heads": 2}),
        ("gemma", {"hidden_act": "gelu"}),
    ],
)
def test_older_config_spelling_matches_transformers(model_type, config_values, tmp_path):
    reference = create_checkpoint(model_type, tmp_path)
    edit_config(tmp_path, rope_parameters=..., **config_values)
    assert_matches_reference(tmp_path, type(reference).from_pretrained(tmp_path, attn_implementation="eager"))


@pytest.mark.parametrize(
    ("config_values", "message"),
    [
        ({"model_type": "unheard_of"}, '"unheard_of".*gpt2.*docs/families.md'),
        ({"hidden_act": "quick_gelu"}, 'hidden_act is "quick_gelu", which is not implemented'),
        ({"rope_parameters": {"rope_type": "axial"}}, 'rotary scaling "axial" is not implemented'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types mixes"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "chunked"]}, 'layer type "chunked"'),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "n_layers.*1024"),
        ({"num_hidden_layers": 10_000_000}, "n_layers.*1024"),
        ({"hidden_size": "wide"}, "wrong kind|emb_dim"),
    ],
)
def test_unimplemented_config_value_is_rejected(config_values, message, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    edit_config(tmp_path, **{"model_type": "llama", **create_family("llama").example, **config_values})
    with raises_zoo_error(message):
        zoo.outline(tmp_path)
