"""Greedy decoding, penalties and beam search give transformers' tokens."""

import pytest

import zoo
from support import build_tiny_model, oracle

PROMPTS = [
    "Once upon a time", "The capital of France is", "def fibonacci(n):", "1, 2, 3,", "Q: Why is the sky blue?\nA:",
    "He said, \"", "In 1969,", "The", "Dear Sir or Madam,\n\n", "naïve café 🙂", "BREAKING:", "To be, or not to be",
    "Ingredients:\n- 2 eggs", "All rights reserved.", "Thanks for reading!\n", "x = 3; y =", "   ", "Der Hund ist",
    "The results (see Table 2) show that", "Follow us on Twitter.",
]  # fmt: skip
EQUIVALENT_OPTIONS = [
    ({}, {}),
    ({"repetition_penalty": 1.3}, {"repetition_penalty": 1.3}),
    ({"no_repeat_ngram": 2}, {"no_repeat_ngram_size": 2}),
    ({"beams": 3, "length_penalty": 0.6}, {"num_beams": 3, "length_penalty": 0.6}),
]


@pytest.mark.parametrize(("options", "transformers_options"), EQUIVALENT_OPTIONS, ids=str)
def test_gpt2_gives_the_tokens_of_transformers(gpt2, options, transformers_options):
    reference, tokenizer = oracle.open_pretrained("openai-community/gpt2")
    expected = [
        oracle.generate_ids(reference, prompt_ids, max_new_tokens=12, **transformers_options)[0]
        for prompt_ids in tokenizer(PROMPTS).input_ids
    ]
    completions = gpt2.generate_batch(PROMPTS, max_new_tokens=12, **options)
    assert [completion.token_ids for completion in completions] == expected


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_beams_that_end_often_rank_as_in_transformers(length_penalty, early_stopping, tmp_path):
    model = build_tiny_model(vocab_size=12, tokenizer={"type": "ids", "end_ids": [0]})
    reference = oracle.open_model(zoo.export(model, tmp_path / "exported"))
    options = {
        "max_new_tokens": 12,
        "min_new_tokens": 2,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
        "repetition_penalty": 1.5,
    }
    for prompt in ([1], [2, 3], [4, 5, 6], [7, 7]):
        expected = oracle.generate_ids(
            reference, prompt, num_beams=4, num_return_sequences=3, pad_token_id=0, **options
        )
        assert [completion.token_ids for completion in model.generate(prompt, beams=4, n=3, **options)] == expected
