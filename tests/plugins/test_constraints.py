"""Constrained decoding with `json_schema`, `regex`, `choices` and `grammar`."""

import json
import random
import re

import jsonschema
import pytest

import zoo
from support import build_tiny_model, raises_zoo_error
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "naïve 🐕"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PATTERN = r" ?[0-9]{3}-[a-zé]{2,5}"
CHOICES = ["yes", "yes, please", ' no "way"', "中文", "</s>"]


def is_valid_json(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece", "sentencepiece-legacy"])
def model(request, pretrained, tmp_path_factory):
    if request.param == "gpt2":
        return build_tiny_model(tokenizer=pretrained("gpt2").variant["tokenizer"], vocab_size=50257, context_length=128)
    tokenizer = write_llama_tokenizer(tmp_path_factory.mktemp("llama"), legacy=request.param.endswith("legacy"))
    return build_tiny_model(tokenizer=tokenizer, vocab_size=LLAMA_VOCAB_SIZE, context_length=128)


@pytest.mark.parametrize("prompt", ["Say:", ""])
@pytest.mark.parametrize(
    ("constraint", "is_valid"),
    [
        ({"json_schema": SCHEMA}, is_valid_json),
        ({"regex": PATTERN}, re.compile(PATTERN).fullmatch),
        ({"choices": CHOICES}, CHOICES.__contains__),
        ({"grammar": 'start: " (" start? ")"'}, lambda text: text == " (" * text.count(")") + ")" * text.count("(")),
    ],
    ids=["json_schema", "regex", "choices", "grammar"],
)
def test_every_constrained_sample_is_valid(model, prompt, constraint, is_valid):
    completions = model.generate(prompt, n=16, seed=0, **constraint)
    assert {completion.finish_reason for completion in completions} == {"stop"}
    assert all(is_valid(completion.text) for completion in completions)
    assert len({completion.text for completion in completions}) > 1


def test_forced_tokens_spell_the_text_that_the_grammar_requires(model):
    request = zoo.Engine(model).submit("Say:", regex="the answer is obviously 4[0-9]")
    [constraint] = request.create_token_selector(0).processors
    token_bytes = model.tokenizer.token_bytes()
    forced_bytes = b"".join(token_bytes[token_id] for token_id in constraint.get_forced_tokens(request.prompt_ids))
    assert forced_bytes.startswith(b"the answer is obviously")


def test_forced_tokens_share_a_forward_pass():
    engine = zoo.Engine(build_tiny_model())
    request = engine.submit("a", choices=["a long forced answer"], stop_tokens=[0], draft=False)
    step_count = 0
    while not request.done:
        engine.step()
        step_count += 1
    assert request.get_completions()[0].text == "a long forced answer"
    assert step_count <= 4


@pytest.mark.parametrize("options", [{"beams": 3}, {"draft": "ngram", "temperature": 1.0, "seed": 1}])
def test_a_constraint_holds_under_beam_search_and_speculation(options):
    completion = build_tiny_model().generate("abab", regex="(ab){3,9}c", stop_tokens=[0], **options)
    assert re.fullmatch("(ab){3,9}c", completion.text)


@pytest.mark.parametrize(
    "constraint", [{"regex": "("}, {"json_schema": {"type": "cat"}}, {"choices": []}, {"grammar": "start: missing"}]
)
def test_an_invalid_constraint_is_rejected(constraint):
    [keyword] = constraint
    with raises_zoo_error(keyword):
        build_tiny_model().generate("a", stop_tokens=[0], **constraint)


def test_the_output_matches_a_random_regex():
    model = build_tiny_model()
    rng = random.Random(0)
    for seed in range(20):
        pattern = "".join(rng.choice(["a", "[b-d]", "(é|xy)"]) + rng.choice(["", "?", "{2}"]) for _ in range(4))
        assert re.fullmatch(pattern, model.generate("a", regex=pattern, stop_tokens=[0], temperature=2, seed=seed).text)
