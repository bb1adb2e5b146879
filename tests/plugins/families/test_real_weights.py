"""The built-in variants against transformers, on the hub's weights."""

import copy

import pytest
import torch

import zoo
from support import assert_close, compute_logits, oracle, require_hub

VARIANTS = [
    "gpt2",
    "gpt2-medium",
    "distilgpt2",
    "openai-gpt",
    "pythia-70m",
    pytest.param("tiny-starcoder", marks=pytest.mark.large),
    "smollm2-135m-instruct",
    pytest.param("granite-4.0-350m", marks=pytest.mark.large),
    "t5-small",
    "flan-t5-small",
    pytest.param("bart-large-cnn", marks=pytest.mark.large),
]
TEXT = "summarize: The tower is 324 metres tall, about the same as an 81-storey building. It's the tallest in Paris,"


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_ids_logits_and_text_match_transformers(name, pretrained):
    model = pretrained(name)
    reference, tokenizer = oracle.open_pretrained(model.variant.weights.partition("@")[0])
    assert model.load_report.list_warnings() == []
    assert zoo.outline(name).variant.stacks == model.variant.stacks, "zoo show must describe what zoo load builds"

    ids = model.tokenizer.encode(TEXT)
    assert ids == tokenizer(TEXT).input_ids
    batch = torch.tensor([ids])
    expected = (reference(batch, decoder_input_ids=batch) if model.encoder else reference(batch)).logits
    atol = 1e-3
    largest_logit = expected.abs().max().item()
    if largest_logit > 1000:  # Pythia's logits are so large that float32 rounding alone exceeds 1e-3.
        assert_close(copy.deepcopy(model).double()(batch), copy.deepcopy(reference).double()(batch).logits, 1e-6)
        atol = 2e-5 * largest_logit
    assert_close(compute_logits(model, ids, source=batch if model.encoder else None), expected, atol)
    length = {} if "max_new_tokens" in model.variant.generation else {"max_new_tokens": 50}
    assert [model.generate(TEXT, **length).token_ids] == oracle.generate_ids(reference, ids, **length)


def test_flan_t5_in_float16_gives_the_float32_answer(pretrained):
    require_hub()
    prompt = "Translate to German: The house is wonderful."
    expected = pretrained("flan-t5-small").generate(prompt, max_new_tokens=8).token_ids
    assert zoo.load("flan-t5-small", dtype="float16").generate(prompt, max_new_tokens=8).token_ids == expected
