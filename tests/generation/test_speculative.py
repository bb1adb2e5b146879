"""Speculative decoding saves forward passes and leaves the text as it is."""

import pytest

import zoo
from support import SEQ2SEQ, build_tiny_model, require_hub
from support.decoding import CACHE_KINDS, PROMPTS, build_model_with_cache_kind, record_pass_sizes
from zoo.acceleration.decode_costs import DecodeCostTable
from zoo.acceleration.graph_cache import get_graph_cache
from zoo.generation.speculative import compute_best_draft_length
from zoo_plugins.decoding.drafters import NgramDrafter

SAMPLED = {"temperature": 1.5, "seed": 3, "max_new_tokens": 12, "repetition_penalty": 1.3}


@pytest.mark.parametrize("cache_kind", CACHE_KINDS)
@pytest.mark.parametrize("options", [{"max_new_tokens": 16}, SAMPLED], ids=["greedy", "sampled"])
def test_speculation_leaves_the_text_as_it_is(cache_kind, options):
    model = build_model_with_cache_kind(cache_kind)
    smaller_model = build_tiny_model(n_layers=1, **(SEQ2SEQ if model.encoder else {}))
    expected = model.generate_batch(PROMPTS[:3], **options)
    for draft in ("ngram", "self", smaller_model, {"type": "model", "model": model, "confidence": 0.0}):
        assert model.generate_batch(PROMPTS[:3], draft=draft, **options) == expected


def test_correct_draft_saves_passes():
    model = build_tiny_model()
    token_counts = record_pass_sizes(model)
    model.generate("ab", max_new_tokens=41, draft={"type": "model", "model": build_tiny_model(), "confidence": 0.0})
    assert token_counts == [2, 9, 9, 9, 9, 4]


@pytest.mark.parametrize("attention", ["multi_head", "gated_deltanet"])
def test_rejected_draft_does_not_recompute_the_prompt(attention):
    class WrongDrafter(zoo.Drafter):
        def propose(self, draft):
            return [0, 0]

    model = build_tiny_model(attention=attention)
    expected = model.generate("a" * 30, max_new_tokens=12)
    token_counts = record_pass_sizes(model)
    assert model.generate("a" * 30, max_new_tokens=12, draft=WrongDrafter()) == expected
    assert max(token_counts[1:]) <= 4


def test_forced_tokens_take_one_forward_pass():
    model = build_tiny_model()
    token_counts = record_pass_sizes(model)
    completion = model.generate("ab", regex="[xy]: a long forced text", stop_tokens=[0], draft=False)
    assert completion.text[1:] == ": a long forced text"
    assert len(token_counts) <= 3


def test_default_speculative_decoding_matches_plain_decoding(gpt2):
    for options in ({}, {"top_p": 0.95, "seed": 0}):
        speculative = gpt2.generate("The lighthouse", max_new_tokens=70, **options)
        assert speculative == gpt2.generate("The lighthouse", max_new_tokens=70, draft=False, **options)
    assert get_graph_cache(gpt2).draft_weights.is_built


def test_short_request_drafts_repeated_text_without_draft_weights(monkeypatch):
    monkeypatch.setattr("zoo_plugins.decoding.drafters.MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr("zoo.generation.speculative.compute_best_draft_length", lambda **_: 5)
    model = build_tiny_model()
    options = {"max_new_tokens": 40, "logit_bias": {7: 100}}
    expected = model.generate("ab", draft=False, **options)
    engine = zoo.Engine(model, frozen_model=True)
    request = engine.submit("ab", **options)
    step_count = 0
    while not request.done:
        engine.step()
        step_count += 1
    assert engine.finish(request) == [expected]
    assert step_count < 20
    assert not get_graph_cache(model).draft_weights.is_built


def test_long_sequence_does_not_use_the_costs_of_short_ones():
    table = DecodeCostTable()
    for length, seconds in [(10, 0.01), (500, 0.01), (4100, 0.03), (5000, 0.03)]:
        table.get_costs(length).record_step(1, seconds)
    table.get_costs(4100).record_draft(2, 0.05)
    assert table.get_costs(100).step_seconds == {1: 0.01}
    assert table.get_costs(4500).step_seconds == {1: 0.03}
    assert table.get_costs(4500).draft_token_seconds == 0.025


def test_warm_up_steps_of_a_long_sequence_are_not_taken_for_its_cost():
    costs = DecodeCostTable().get_costs(4100)
    for _ in range(3):
        costs.record_step(1, 0.05, is_warmup=True)
    assert costs.step_seconds == {}


def test_bfloat16_greedy_text_is_the_same_on_every_call(monkeypatch):
    monkeypatch.setattr("zoo.acceleration.draft_weights.BREAK_EVEN_TOKENS_16_BIT", 64)
    require_hub()
    model = zoo.load("distilgpt2", dtype="bfloat16")
    assert len({model.generate("The old lighthouse keeper", max_new_tokens=40).text for _ in range(3)}) == 1
    assert get_graph_cache(model).draft_weights.is_built


@pytest.mark.parametrize(
    ("acceptance_rate", "draft_token_seconds", "decode_seconds", "expected"),
    [
        (0.99, 0.1, {1: 1.0, 9: 1.2}, 8),
        (0.7, 0.25, {1: 1.0, 9: 1.4}, 2),
        (0.99, 0.1, {1: 1.0, 4: 1.0, 5: 3.0, 9: 4.0}, 3),
        (0.9, 1.0, {1: 1.0}, 0),
    ],
    ids=["accurate drafts", "inaccurate drafts", "costly verification", "costly drafts"],
)
def test_draft_length_follows_the_measured_costs(acceptance_rate, draft_token_seconds, decode_seconds, expected):
    assert compute_best_draft_length(acceptance_rate, draft_token_seconds, decode_seconds, list(range(9))) == expected


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9, 2]),
        ([7, 8, 7, 8], [7, 8, 7]),
        ([1, 2, 3, 2], []),
        ([1], []),
        ([256, 256, 0, 9, 1, 1], []),
    ],
    ids=["longest match", "loop", "match too short", "one token", "equal bytes across ids"],
)
def test_ngram_drafter_continues_the_latest_longest_match(token_ids, expected):
    assert NgramDrafter().find_continuation(token_ids, 3) == expected
