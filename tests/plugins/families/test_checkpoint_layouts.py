"""The layouts in which checkpoints differ from what `save_pretrained` writes by default."""

import json

import pytest
import torch

import zoo
from support import assert_close, compute_logits, oracle, raises_zoo_error
from support.families import compute_reference_logits, create_checkpoint, edit_config, edit_tensors, list_cases

IDS = [5, 6, 7, 8]
CASES = dict(list_cases())


def assert_matches_reference(directory, reference):
    assert_close(compute_logits(zoo.load(directory), IDS), compute_reference_logits(reference, torch.tensor([IDS])))


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gemma3", "mistral3"]
)
def test_in_memory_layout_of_transformers_loads(model_type, tmp_path):
    reference = create_checkpoint(model_type, tmp_path / "original", **CASES[model_type])
    reference.save_pretrained(tmp_path / "converted", save_original_format=False)
    assert_matches_reference(tmp_path / "converted", reference)


def test_load_report_lists_the_skipped_vision_tensors(tmp_path):
    create_checkpoint("gemma3", tmp_path, **CASES["gemma3"])
    report = zoo.load(tmp_path).load_report
    assert {name.partition(".")[0] for name in report.skipped} == {"vision_tower", "multi_modal_projector"}
    assert "vision_tower" in str(report)


def test_gemma4_ignores_key_weights_in_layers_that_share_keys(tmp_path):
    layer_types = ["full_attention"] * 2
    reference = create_checkpoint("gemma4_text", tmp_path, layer_types=layer_types, num_kv_shared_layers=1)
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.layers.1.self_attn.k_proj.weight": torch.ones(32, 32)})
    assert_matches_reference(tmp_path, reference)


def test_untied_t5_head_is_detected_although_the_config_says_tied(tmp_path):
    create_checkpoint("t5", tmp_path, tie_word_embeddings=False)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": torch.randn(64, 32)})
    ids = torch.tensor([IDS])
    assert_close(zoo.load(tmp_path)(ids, source=ids), compute_reference_logits(oracle.open_model(tmp_path), ids, ids))


def test_missing_prefix_mask_buffer_and_copy_of_tied_weight_are_accepted(tmp_path):
    reference = create_checkpoint("gpt2", tmp_path)
    extra = {"h.0.attn.bias": torch.ones(1), "lm_head.weight": reference.lm_head.weight}
    edit_tensors(
        tmp_path, lambda tensors: {name.removeprefix("transformer."): tensors[name] for name in tensors} | extra
    )
    assert_matches_reference(tmp_path, reference)


def test_tied_weights_that_differ_are_rejected(tmp_path):
    create_checkpoint("gpt2", tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": torch.zeros(64, 32)})
    with raises_zoo_error("tied"):
        zoo.load(tmp_path)


def test_bfloat16_shards_load(tmp_path):
    create_checkpoint("llama", tmp_path / "whole").bfloat16().save_pretrained(
        tmp_path / "shards", max_shard_size="10KB"
    )
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_matches_reference(tmp_path / "shards", oracle.open_model(tmp_path / "shards"))


@pytest.mark.parametrize(
    ("model_type", "config_values", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, "layers.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1"),
        ("llama", {"intermediate_size": 44}, r"mlp.\w+.weight.*shape"),
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 1}, "shape"),
        ("phi3", {"intermediate_size": 24}, "shape"),
    ],
)
def test_config_that_contradicts_the_tensors_is_rejected(model_type, config_values, message, tmp_path):
    create_checkpoint(model_type, tmp_path)
    edit_config(tmp_path, **config_values)
    with raises_zoo_error(message):
        zoo.load(tmp_path)


def test_generation_config_gives_defaults_and_end_ids(tmp_path):
    create_checkpoint("llama", tmp_path)
    config = {
        "do_sample": True,
        "top_p": 0.8,
        "repetition_penalty": 1.1,
        "eos_token_id": [3, 4],
        "suppress_tokens": [7],
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    model = zoo.load(tmp_path)
    expected = {"temperature": 1.0, "top_k": 50, "top_p": 0.8, "repetition_penalty": 1.1}
    assert model.variant.generation == expected | {"logit_bias": {"7": -torch.inf}}
    assert list(model.tokenizer.end_ids) == [3, 4]
    model.save("saved")
    assert zoo.load("saved").generate([5], seed=1) == model.generate([5], seed=1)
