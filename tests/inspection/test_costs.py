"""The resource estimate, against what a real model allocates and computes."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import zoo
from support import SEQ2SEQ, TINY, build_tiny_model, run_cli
from support.model_properties import build_custom_model, draw_token_ids, run_cached_pass
from zoo.generation.kv_cache import AttentionBackend
from zoo.generation.slot_manager import SlotManager
from zoo.inspection.cache_size import compute_cache_bytes
from zoo.plugin_api import ModelRunner, SequenceInput

VARIANTS = {
    "grouped_query_experts": {"feedforward": "experts", "attention.n_kv_heads": 1},
    "looped": {"stack": {"type": "looped", "loops": 3, "prelude": 1}},
    "latent": {"attention": {"type": "configurable", "value_dim": 4}},
    "shared_kv": {"attention": "shared_kv"},
    "recurrent": {"attention": "running_sum", "block": "double_mixing"},
    "convolution": {"layers.0.attention": "convolution_mixer"},
    "windowed": {"context_length": 128, "layers.0.attention.window": 8},
}


def count_allocated_bytes(manager):
    return sum(tensor.nbytes for tensor in manager.cache.get_tensors().values() if tensor.is_floating_point())


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("gpt2", {}, 124_439_808),
        ("gpt2", {"qkv_bias": False}, 124_412_160),
        ("gpt-124m", {}, 163_009_536),
        ("gpt2-xl", {}, 1_557_611_200),
        ("pythia-70m", {}, 70_426_624),
        ("t5-small", {}, 60_506_624),
    ],
)
def test_parameter_count_matches_the_published_one(name, overrides, expected):
    assert zoo.costs(zoo.outline(name, **overrides)).parameters == expected


@pytest.mark.parametrize("name", VARIANTS)
def test_cache_size_equals_the_allocated_bytes(name):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    token_ids = draw_token_ids(model.variant["context_length"])
    run_cached_pass(model, manager, {manager.allocate_slot(token_ids): token_ids})
    meta_model = zoo.outline(registry=model.registry, **TINY | VARIANTS[name])
    assert zoo.costs(meta_model).memory["float32"]["cache"] == count_allocated_bytes(manager)
    assert compute_cache_bytes(model, len(token_ids)) == count_allocated_bytes(manager)


def test_cache_size_includes_cross_attention():
    model = build_tiny_model(**SEQ2SEQ).to(torch.bfloat16)
    runner = ModelRunner(model)
    token_ids = draw_token_ids(64)
    runner.run([SequenceInput(runner.slot_manager.allocate_slot(token_ids, token_ids), token_ids)])
    assert zoo.costs(model).memory["bfloat16"]["cache"] == count_allocated_bytes(runner.slot_manager)


@pytest.mark.parametrize("name", ["grouped_query_experts", "looped", "latent", "shared_kv", "recurrent"])
def test_flops_equal_those_of_a_decode_step_at_half_the_context(name):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    manager.cache.backend = AttentionBackend(lambda *_, **__: False, None)
    token_ids = draw_token_ids(32)
    slot_index = manager.allocate_slot(token_ids)
    run_cached_pass(model, manager, {slot_index: token_ids[:-1]})
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run_cached_pass(model, manager, {slot_index: token_ids})
    assert zoo.costs(model).flops_per_token == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_sliding_window_limits_the_attention_flops():
    full, windowed = (zoo.costs(zoo.outline(**TINY, attention={"window": window})) for window in (32, 8))
    assert full.flops_per_token - windowed.flops_per_token == 2 * 4 * (32 - 8) * 32  # layers × 4 × keys × emb_dim


def test_part_without_a_kv_cache_has_the_flops_of_its_cached_equivalent():
    model = build_tiny_model()
    uncached_class = type("Uncached", (type(model.decoder.blocks[0].attention),), {"stepwise": False})
    estimate = zoo.costs(build_tiny_model(attention=uncached_class))
    assert estimate.memory["float32"]["cache"] == 0
    assert estimate.flops_per_token == zoo.costs(model).flops_per_token


def test_diff_gives_one_row_for_a_key_that_varies_by_layer():
    overrides = ["--set", "attention.window=64", "--set", "layers.3::4.attention.window=8"]
    rows = [
        " ".join(line.split()) for line in run_cli("show", "--diff", "gpt2", "gpt2", *overrides).stdout.splitlines()
    ]
    assert rows[1:3] == ["attention.window - 64 (all but 3::4)", "8 (layers 3::4)"]


def test_json_diff_has_the_differing_keys_and_cache_sizes():
    document = json.loads(run_cli("show", "--diff", "gpt2", "gpt2", "--set", "stack=looped", "--json").stdout)
    assert document["differences"]["stack"] == ["sequential", "looped"]
    assert document["cache"] == [12 * 2 * 768 * 1024 * 4, 24 * 2 * 768 * 1024 * 4]
