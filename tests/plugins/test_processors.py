"""Logits processors that truncate, penalize, bias or force tokens."""

import pytest
import torch
import transformers

import zoo
from support import build_tiny_model


def apply_processor(keyword, value, logits, token_ids=((0,),)):
    [processor_config] = zoo.Engine(build_tiny_model()).create_config(**{keyword: value}).processors
    processor = processor_config.create_part({"prompt_length": 1, "vocab_size": logits.shape[1]})
    return processor(logits.clone(), torch.tensor(token_ids))


@pytest.mark.parametrize(
    ("keyword", "warper_class", "values"),
    [
        ("top_k", transformers.TopKLogitsWarper, [1, 40, 10**6]),
        ("top_p", transformers.TopPLogitsWarper, [0.0, 0.3, 0.9, 0.99]),
        ("min_p", transformers.MinPLogitsWarper, [0.001, 0.2, 1.0]),
        ("typical_p", transformers.TypicalLogitsWarper, [0.2, 0.9]),
    ],
)
def test_truncation_keeps_the_tokens_that_transformers_keeps(keyword, warper_class, values):
    logits = torch.randn(12, 5000) * torch.linspace(0.5, 6, 12)[:, None]
    for value in values:
        expected = warper_class(value)(None, logits).isfinite()
        assert torch.equal(apply_processor(keyword, value, logits).isfinite(), expected)


def test_top_p_keeps_the_token_that_crosses_the_threshold():
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log()
    assert apply_processor("top_p", 0.6, logits).isfinite().tolist() == [[False, True, True]]


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("repetition_penalty", 2.0, [2, -8, 2, 4]),
        ("presence_penalty", 1.0, [4, -5, 3, 4]),
        ("frequency_penalty", 1.0, [4, -6, 3, 4]),
        ("no_repeat_ngram", 2, [4, -4, -torch.inf, 4]),
        ("logit_bias", {3: -1.5}, [4, -4, 4, 2.5]),
        ("sequence_bias", [([2, 1, 0], 1.0), ([1, 1, 2], 1.0), ([3], -1.0)], [5, -4, 4, 3]),
    ],
)
def test_penalties_and_biases_change_the_expected_logits(keyword, value, expected):
    logits = torch.tensor([[4.0, -4, 4, 4]])
    assert apply_processor(keyword, value, logits, token_ids=[[0, 1, 2, 1]]).tolist() == [expected]


@pytest.mark.parametrize("temperature", [0, 1e-20, 1e-40])
def test_a_temperature_near_zero_is_greedy(temperature):
    model = build_tiny_model()
    assert model.generate("ab", temperature=temperature) == model.generate("ab")


def test_first_token_and_last_token_are_forced():
    token_ids = build_tiny_model().generate("ab", first_token="x", last_token=7, max_new_tokens=4).token_ids
    assert (token_ids[0], token_ids[3]) == (ord("x"), 7)


def test_forced_tokens_give_the_continuation_of_the_longer_prompt():
    model = build_tiny_model()
    expected_ids = model.generate("abxyz", max_new_tokens=5).token_ids
    assert model.generate("ab", forced_tokens=list(b"xyz"), max_new_tokens=8).token_ids == [*b"xyz", *expected_ids]


@pytest.mark.parametrize(
    ("options", "expected_length"), [({}, 1), ({"min_new_tokens": 5}, 6), ({"min_total_tokens": 5}, 4)]
)
def test_a_minimum_length_delays_the_end_token(options, expected_length):
    completion = build_tiny_model().generate("ab", logit_bias={0: 100}, stop_tokens=[0], **options)
    assert len(completion.token_ids) == expected_length
