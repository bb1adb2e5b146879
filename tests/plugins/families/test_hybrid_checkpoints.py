"""Hub spellings and edge cases of the families in `zoo_plugins.hybrid_families`."""

import math

import pytest
import torch

import zoo
from support import assert_close, compute_logits, oracle, raises_zoo_error
from support.families import compute_reference_logits, create_checkpoint, edit_config, edit_tensors

TOKEN_IDS = [index % 61 + 3 for index in range(70)]  # This is longer than one chunk of the recurrence.


def assert_matches_transformers(directory):
    reference = oracle.open_model(directory, attn_implementation="eager")
    expected = compute_reference_logits(reference, torch.tensor([TOKEN_IDS]))
    assert_close(compute_logits(zoo.load(directory), TOKEN_IDS), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("model_type", "config_values"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}),
        ("qwen3_next", {"num_experts": 0}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("nemotron_h", {"mlp_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_edge_case_config_matches_transformers(model_type, config_values, tmp_path):
    create_checkpoint(model_type, tmp_path, **config_values)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config_values"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
        ("nemotron_h", {"layers_block_type": ..., "hybrid_override_pattern": "ME*-"}),
        ("lfm2", {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": ..., "block_ff_dim": 48}),
        ("mamba2", {"time_step_limit": [0.6, math.inf]}),
        ("qwen3_next", {"rope_parameters": ..., "rope_theta": 300, "partial_rotary_factor": 0.5}),
    ],
)
def test_older_config_spelling_matches_transformers(model_type, config_values, tmp_path):
    create_checkpoint(model_type, tmp_path)
    edit_config(tmp_path, **config_values)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3_next", "lfm2_moe", "granitemoehybrid", "nemotron_h", "deepseek_v3"])
def test_stacked_experts_load(model_type, tmp_path):
    reference = create_checkpoint(model_type, tmp_path / "original")
    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert_matches_transformers(tmp_path / "stacked")


@pytest.mark.parametrize(
    ("model_type", "tensor_name"),
    [
        ("qwen3_5_text", "mtp.fc.weight"),
        ("nemotron_h", "mtp.layers.0.enorm.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_multi_token_prediction_weights_are_skipped_and_reported(model_type, tensor_name, tmp_path):
    create_checkpoint(model_type, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {tensor_name: torch.ones(3)})
    assert list(zoo.load(tmp_path).load_report.skipped) == [tensor_name]


def test_latent_experts_are_rejected(tmp_path):
    create_checkpoint("nemotron_h", tmp_path, moe_latent_size=8)
    with raises_zoo_error("moe_latent_size is 8, which is not implemented"):
        zoo.load(tmp_path)
