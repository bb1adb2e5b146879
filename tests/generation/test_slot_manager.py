"""Prefix caching, rollback and sliding windows in the KV cache, checked against uncached passes."""

import random

import pytest
import torch

from support import assert_close, compute_logits
from support.model_properties import assert_logits_close, build_custom_model, draw_token_ids, run_cached_pass
from zoo.generation.kv_cache import WINDOW_MARGIN_TOKENS, AttentionBackend
from zoo.generation.slot_manager import SlotManager

CONTEXT_LENGTH = 400
WINDOWED = {"attention": {"type": "configurable", "window": 6}, "position": "rotary", "context_length": CONTEXT_LENGTH}
LONGROPE = {"type": "longrope", "trained_length": 40, "long_factors": [4.0] * 4}
VARIANTS = {
    "two_windows": WINDOWED | {"layers.1.attention.window": 30},
    "window_with_bias": WINDOWED | {"position": "alibi", "layers.1.attention.window": "null"},
    "shared_window": WINDOWED | {"layers.1.attention": {"source_layer": 0, "window": 4, "sinks": True}},
    "window_and_convolution": WINDOWED | {"layers.0.attention": "convolution_mixer"},
    "window_and_state": WINDOWED | {"layers.0.attention": "running_sum"},
    "longrope": {"position": LONGROPE, "context_length": CONTEXT_LENGTH},
}
NO_BACKEND = AttentionBackend(lambda *_, **__: False, None)


def fill_slot(model, manager, token_ids):
    slot_index = manager.allocate_slot(token_ids)
    run_cached_pass(model, manager, {slot_index: token_ids})
    return slot_index


@pytest.mark.parametrize("uses_backend", [True, False], ids=["backend", "plain"])
@pytest.mark.parametrize("name", VARIANTS)
def test_random_slot_operations_give_uncached_logits(name, uses_backend):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    if not uses_backend:
        manager.cache.backend = NO_BACKEND
    rng = random.Random(f"{name} {uses_backend}")
    sequences = {manager.allocate_slot([1]): [1]}
    for _ in range(45):
        slot_index = rng.choice(list(sequences))
        token_ids = sequences[slot_index]
        operation = rng.choice(["append", "append", "roll_back", "snapshot", "fork", "share_prefix", "reuse"])
        if operation == "roll_back" or len(token_ids) > CONTEXT_LENGTH - 110:
            removed_count = rng.choice([1, 5, WINDOW_MARGIN_TOKENS - 1, WINDOW_MARGIN_TOKENS + 2, 150])
            sequences[slot_index] = token_ids[: max(len(token_ids) - removed_count, 1)]
        elif operation == "snapshot":
            manager.save_snapshot(slot_index, is_prompt=rng.random() < 0.5)
        elif operation == "fork":
            sequences[manager.fork_slot(slot_index)] = token_ids
        elif operation in ("share_prefix", "reuse"):
            if operation == "reuse":
                manager.free_slot(slot_index)
                del sequences[slot_index]
            prefix = token_ids[: rng.randint(1, len(token_ids))]
            sequences[manager.allocate_slot(prefix)] = prefix
        if len(sequences) > 3:
            freed_index = rng.choice(list(sequences))
            manager.free_slot(freed_index)
            del sequences[freed_index]

        row_count = 1 if manager.requires_equal_lengths else rng.randint(1, len(sequences))
        batch = {}
        for index in rng.sample(list(sequences), row_count):
            if len(sequences[index]) <= CONTEXT_LENGTH - 110:
                sequences[index] = sequences[index] + rng.choices(range(256), k=rng.choice([1, 1, 4, 30, 100]))
            batch[index] = sequences[index]
        for token_ids, logits in zip(batch.values(), run_cached_pass(model, manager, batch), strict=True):
            assert_logits_close(logits, compute_logits(model, token_ids)[0, -len(logits) :])


@pytest.mark.parametrize("name", ["two_windows", "window_with_bias", "shared_window"])
def test_static_shapes_give_uncached_logits_after_the_ring_wraps(name):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    manager.cache.backend = NO_BACKEND
    rows = [draw_token_ids(150), draw_token_ids(5, seed=1)]
    sequences = {fill_slot(model, manager, row[:-3]): row for row in rows}
    for row, logits in zip(rows, run_cached_pass(model, manager, sequences, static=True), strict=True):
        assert_logits_close(logits, compute_logits(model, row)[0, -3:])


def test_sliding_window_layer_stores_only_its_window_and_the_margin():
    model = build_custom_model(**VARIANTS["window_with_bias"])
    manager = SlotManager(model)
    fill_slot(model, manager, draw_token_ids(CONTEXT_LENGTH))
    capacities = [buffer.keys.shape[2] for buffer in manager.cache.self_attention_kv.values()]
    assert capacities == [6 + WINDOW_MARGIN_TOKENS, CONTEXT_LENGTH]


@pytest.mark.parametrize("name", ["two_windows", "window_and_convolution", "window_and_state"])
def test_rejected_draft_does_not_recompute_the_prompt(name):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    prompt = draw_token_ids(100)
    slot_index = fill_slot(model, manager, prompt)
    manager.save_snapshot(slot_index)
    run_cached_pass(model, manager, {slot_index: [*prompt, 1, 2, 3]})
    (logits,) = run_cached_pass(model, manager, {slot_index: [*prompt, 4]})
    assert len(logits) == 1


@pytest.mark.parametrize("name", ["two_windows", "window_and_state"])
def test_prompt_snapshot_outlasts_a_long_completion(name):
    model = build_custom_model(**VARIANTS[name])
    manager = SlotManager(model)
    token_ids = draw_token_ids(300)
    slot_index = fill_slot(model, manager, token_ids[:100])
    manager.save_snapshot(slot_index, is_prompt=True)
    run_cached_pass(model, manager, {slot_index: token_ids})
    manager.free_slot(slot_index)

    next_ids = [*token_ids[:100], 0]
    (logits,) = run_cached_pass(model, manager, {manager.allocate_slot(next_ids): next_ids})
    assert_close(logits, compute_logits(model, next_ids)[0, -1:])


@pytest.mark.parametrize(("sequence_length", "expected"), [(30, 8), (37, 3), (40, 0), (41, 8)])
def test_draft_stops_at_a_length_threshold(sequence_length, expected):
    manager = SlotManager(build_custom_model(**VARIANTS["longrope"]))
    assert manager.limit_draft_length(sequence_length, 8) == expected


def test_invalidated_prefix_is_not_reused():
    model = build_custom_model()
    manager = SlotManager(model)
    token_ids = draw_token_ids(10)
    active_index = fill_slot(model, manager, token_ids)
    manager.free_slot(manager.fork_slot(active_index))
    manager.invalidate_prefix_cache()
    assert manager.count_uncached_tokens(active_index, token_ids) == 0
    assert manager.count_uncached_tokens(manager.allocate_slot(token_ids), token_ids) == 10


def test_cache_allocated_in_inference_mode_is_usable_outside_it():
    model = build_custom_model(**VARIANTS["window_and_state"])
    manager = SlotManager(model)
    token_ids = draw_token_ids(10)
    with torch.inference_mode():
        slot_index = fill_slot(model, manager, token_ids[:-1])
    (logits,) = run_cached_pass(model, manager, {slot_index: token_ids})
    assert_close(logits, compute_logits(model, token_ids)[0, -1:])
