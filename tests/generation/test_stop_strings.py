"""Stop strings, alone and together with special tokens and constraints."""

import json
import random

import pytest

from support.scripted_chat import QWEN3, build_template_model, script_answer
from zoo.generation.text import StopStringFilter

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def model():
    return build_template_model(QWEN3)


@pytest.mark.parametrize("skip_special", [True, False])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user", "\n<|im_start|>"])
def test_a_stop_string_matches_a_special_token(model, stop, skip_special):
    script = script_answer("Done.\n<|im_start|>user\nMore")
    completion = model.generate("a", stop=stop, skip_special=skip_special, processors=[script])
    assert completion.text == "Done.\n".removesuffix(stop[0])
    assert completion.finish_reason == "stop"


def test_a_stop_string_matches_across_a_skipped_special_token(model):
    assert model.generate("a", stop="bc", processors=[script_answer("ab<|im_start|>cd")]).text == "a"


def test_a_partial_match_does_not_reveal_a_special_token(model):
    script = script_answer("a<|im_start|>use b")
    assert model.generate("a", stop="<|im_start|>user", processors=[script]).text == "ause b"


def test_beam_search_ends_at_a_special_stop_string(model):
    script = script_answer("ab<|im_start|>cd")
    completion = model.generate("a", stop="<|im_start|>", beams=2, processors=[script], length_penalty=0)
    assert model.tokenizer.decode(completion.token_ids) == "ab<|im_start|>"


@pytest.mark.parametrize("options", [{}, {"beams": 2}])
def test_a_stop_string_does_not_truncate_a_schema(model, options):
    completion = model.generate("a", json_schema=SCHEMA, stop=["}", " "], **options)
    assert (json.loads(completion.text), completion.finish_reason) == ({"a": 1}, "stop")


def test_a_stop_string_ends_a_constrained_output_where_it_is_valid(model):
    completion = model.generate("a", regex="a,b(,c)*", stop=",", processors=[script_answer("a,b,c")])
    assert (completion.text, completion.finish_reason) == ("a,b", "stop")


def test_a_forced_eos_token_does_not_mark_a_truncated_schema_as_valid(model):
    completion = model.generate("a", json_schema=SCHEMA, last_token="</s>", max_new_tokens=4)
    assert completion.finish_reason == "length"


def test_chunked_text_stops_where_the_whole_text_does():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("abc", k=12))
        stop = "".join(rng.choices("abc", k=rng.randint(1, 4)))
        stop_filter = StopStringFilter([stop])
        output = ""
        for start in range(0, len(text), 3):
            if not stop_filter.has_stopped:
                output += stop_filter.filter_text(text[start : start + 3], last=start == 9)
        assert output == text.partition(stop)[0]
