"""Token selection: batched over rows with different options, and equal to transformers' processors."""

import itertools

import pytest
import scipy.stats
import torch
import transformers

import zoo
from support import assert_close, build_tiny_model, raises_zoo_error
from support.decoding import compute_uncached_logits
from zoo.generation.sampling import SamplingRow, select_tokens
from zoo_plugins.decoding.truncation import Temperature

PROMPT_IDS = [3, 1, 4, 1, 5]
OUTPUT_IDS = [9, 1, 4, 9, 1]
OPTION_SETS = [
    lambda size: {},
    lambda size: {"temperature": size / 2, "top_p": 1 - size / 10},
    lambda size: {"top_k": size * 3, "min_p": size / 100, "typical_p": 0.9},
    lambda size: {"repetition_penalty": size, "no_repeat_ngram": 2},
    lambda size: {"presence_penalty": size, "frequency_penalty": -size / 3, "temperature": 0.0},
    lambda size: {"epsilon_cutoff": size / 100, "eta_cutoff": 0.01, "top_h": 0.9},
]


def create_selector(model, prompt_ids=PROMPT_IDS, **options):
    return zoo.Engine(model).submit(prompt_ids, **options).create_token_selector(0)


@pytest.mark.parametrize(
    ("options", "create_reference"),
    [
        ({"epsilon_cutoff": 0.01}, lambda: transformers.EpsilonLogitsWarper(0.01)),
        ({"epsilon_cutoff": 0.99}, lambda: transformers.EpsilonLogitsWarper(0.99)),
        ({"eta_cutoff": 0.02}, lambda: transformers.EtaLogitsWarper(0.02)),
        ({"top_h": 0.6}, lambda: transformers.TopHLogitsWarper(0.6)),
        ({"top_p": 0.7}, lambda: transformers.TopPLogitsWarper(0.7)),
        ({"top_k": 70}, lambda: transformers.TopKLogitsWarper(70)),
        ({"no_repeat_ngram": 3}, lambda: transformers.NoRepeatNGramLogitsProcessor(3)),
        (
            {"encoder_repetition_penalty": 2.0},
            lambda: transformers.EncoderRepetitionPenaltyLogitsProcessor(2.0, torch.tensor([PROMPT_IDS])),
        ),
        (
            {"exponential_decay_length_penalty": [2, 1.5], "stop_tokens": [7]},
            lambda: transformers.ExponentialDecayLengthPenalty((2, 1.5), 7, len(PROMPT_IDS)),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_processor_matches_transformers(options, create_reference):
    logits = torch.randn(4, 256) * 2
    histories = [PROMPT_IDS + OUTPUT_IDS] * 4
    actual = create_selector(build_tiny_model(), **options).apply_processors(logits, histories)
    assert_close(actual, create_reference()(torch.tensor(histories), logits))
    assert not torch.equal(actual, logits)


def test_rows_with_different_options_select_what_they_select_alone():
    model = build_tiny_model()
    rows = []
    for size, create_options in itertools.product((1, 2, 3), OPTION_SETS):
        prompt_ids = PROMPT_IDS[: size + 2]
        selector = create_selector(model, prompt_ids, seed=size, **create_options(size))
        rows.append(SamplingRow(selector, prompt_ids + OUTPUT_IDS[: 2 * size - 1]))
    assert len({row.selector.batch_key for row in rows}) == len(OPTION_SETS)

    logits = torch.randn(len(rows), 256)
    logits[:, :10] += 3  # The tokens that the penalties apply to.
    expected = [row.selector.select_token(scores, row.token_ids) for row, scores in zip(rows, logits, strict=True)]
    assert select_tokens(logits, rows, graphs=None).tolist() == expected


def test_unbatched_processor_leaves_a_seeded_text_as_it_is():
    model = build_tiny_model()
    options = {"max_new_tokens": 12, "top_p": 0.9, "seed": 5}
    arguments = []

    def record_arguments(logits, token_ids):
        arguments.append((logits.shape, token_ids.tolist()))
        return logits

    completion = model.generate("ab", processors=[record_arguments], **options)
    assert completion == model.generate("ab", **options)
    assert arguments[-1] == ((1, 256), [[*b"ab", *completion.token_ids[:-1]]])


def test_subclass_that_overrides_call_is_called():
    class FirstTokenTemperature(Temperature):
        def __call__(self, logits, token_ids):
            return super().__call__(logits, token_ids).index_fill(-1, torch.tensor(1), 1e4)

    processor = FirstTokenTemperature(temperature=1.0)
    assert build_tiny_model().generate("ab", max_new_tokens=3, processors=[processor]).token_ids == [1, 1, 1]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"processors": [lambda logits, token_ids: logits]}])
def test_non_finite_logits_are_an_error(options):
    model = build_tiny_model(head="linear")
    model.head.out.weight.data[200] = torch.nan
    with raises_zoo_error("logits are not finite"):
        model.generate("ab", **options)


def test_request_with_no_allowed_token_fails_alone():
    engine = zoo.Engine(build_tiny_model(vocab_size=16, tokenizer="ids"))
    exhausted_request = engine.submit([1], no_repeat_ngram=1, top_p=0.9, max_new_tokens=20)
    short_request = engine.submit([1], no_repeat_ngram=1, top_p=0.9, max_new_tokens=15)
    assert sorted(engine.finish(short_request)[0].token_ids) == [0, *range(2, 16)]
    with raises_zoo_error("no token to choose"):
        engine.finish(exhausted_request)


@pytest.mark.parametrize("speculates", [False, True])
def test_sampled_frequencies_follow_the_softmax(speculates):
    model = build_tiny_model()
    draft = speculates and {"type": "model", "model": build_tiny_model(n_layers=1), "confidence": 0.0}
    options = {"max_new_tokens": 3, "temperature": 2, "logit_bias": dict.fromkeys(range(4), 50.0), "draft": draft}
    completions = model.generate("ab", n=600, seed=0, **options)

    counts = []
    expected_counts = []
    for first, second in itertools.product(range(4), repeat=2):
        probabilities = (compute_uncached_logits(model, "ab", [first])[:, :4].double() / 2).softmax(-1)
        expected_counts.append(float(probabilities[0, first] * probabilities[1, second]) * len(completions))
        counts.append(sum(completion.token_ids[:2] == [first, second] for completion in completions))
    assert scipy.stats.chisquare(counts, expected_counts, sum_check=False).pvalue > 0.01
