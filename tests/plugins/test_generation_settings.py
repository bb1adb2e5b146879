"""generation_config.json on loading and on export, against transformers."""

import json
from pathlib import Path

import pytest
import transformers

import zoo
from support import build_tiny_model, oracle
from zoo_plugins.families import generation

LLAMA_CONFIG = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": None,
}
PROMPT_IDS = [5, 6, 7]


def write_model(**settings):
    """Save a random Llama with `settings` in its generation_config.json, and return its directory."""
    directory = Path("llama").resolve()
    if not directory.exists():
        oracle.create_random_model("llama", directory, **LLAMA_CONFIG)
    (directory / "generation_config.json").write_text(json.dumps(settings))
    return directory


def generate_with_transformers(directory):
    [token_ids] = oracle.generate_ids(oracle.open_model(directory), PROMPT_IDS)
    return token_ids


@pytest.mark.parametrize(
    "get_settings",
    [
        lambda greedy_ids: {"max_length": 9},
        lambda greedy_ids: {"max_length": 9, "max_new_tokens": 11},
        lambda greedy_ids: {"max_length": 14, "min_length": 8, "eos_token_id": greedy_ids[0]},
        lambda greedy_ids: {"max_length": 14, "suppress_tokens": greedy_ids[:2]},
        lambda greedy_ids: {"max_length": 14, "begin_suppress_tokens": greedy_ids[:1]},
        lambda greedy_ids: {"max_length": 14, "bad_words_ids": [greedy_ids[1:3]]},
        lambda greedy_ids: {"max_length": 14, "sequence_bias": [[[greedy_ids[0], 3], 9.0]]},
        lambda greedy_ids: {"max_length": 14, "encoder_repetition_penalty": 9.0},
        lambda greedy_ids: {"max_length": 14, "exponential_decay_length_penalty": [2, 2.0], "eos_token_id": 3},
        lambda greedy_ids: {"max_length": 14, "forced_eos_token_id": 3, "eos_token_id": 3, "num_beams": 2},
    ],
)
def test_settings_give_the_tokens_of_transformers(get_settings):
    greedy_ids = generate_with_transformers(write_model(max_length=14))
    directory = write_model(**get_settings(greedy_ids))
    expected_ids = generate_with_transformers(directory)
    model = zoo.load(directory)
    assert expected_ids != greedy_ids or "max_new_tokens" in model.variant.generation
    assert model.generate(PROMPT_IDS).token_ids == expected_ids
    assert "generation setting" not in str(model.load_report)


def test_sampling_settings_apply_only_with_do_sample():
    settings = {"top_h": 0.5, "eta_cutoff": 0.1, "epsilon_cutoff": 0.2}
    assert zoo.load(write_model(**settings)).variant.generation == {}
    expected = settings | {"temperature": 1.0, "top_k": 50}
    assert zoo.load(write_model(do_sample=True, **settings)).variant.generation == expected


def test_a_max_length_of_the_whole_context_keeps_the_default_length():
    assert zoo.load(write_model(max_length=64)).variant.generation == {}


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({"do_sample": True, "num_beams": 2}, "do_sample"),
        ({"encoder_no_repeat_ngram_size": 2}, "encoder_no_repeat_ngram_size"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"a_future_setting": 0}, "a_future_setting"),
    ],
)
def test_the_load_report_names_a_setting_that_is_not_applied(settings, expected_name):
    assert f"generation setting {expected_name}=" in str(zoo.load(write_model(**settings)).load_report)


def test_every_setting_of_transformers_is_classified():
    names = transformers.GenerationConfig().to_dict()
    assert [
        name for name in names if not generation.is_handled(name) and name not in generation.UNSUPPORTED_SETTINGS
    ] == []


def test_the_hf_export_keeps_bans_biases_and_stop_tokens():
    source = zoo.load(write_model(max_length=14))
    greedy_ids = source.generate(PROMPT_IDS).token_ids
    defaults = {"logit_bias": {str(greedy_ids[0]): float("-inf"), "9": 0.5}, "max_new_tokens": 12}
    stop_token = source.generate(PROMPT_IDS, **defaults).token_ids[4]
    model = zoo.load(write_model(eos_token_id=23), generation=defaults | {"stop_tokens": [stop_token]})
    directory = zoo.export(model, "exported", "hf")
    settings = json.loads(Path(directory, "generation_config.json").read_text())
    assert (settings["suppress_tokens"], settings["eos_token_id"]) == (greedy_ids[:1], [23, stop_token])
    expected_ids = model.generate(PROMPT_IDS).token_ids
    assert generate_with_transformers(directory) == expected_ids
    assert zoo.load(directory).generate(PROMPT_IDS).token_ids == expected_ids


def test_defaults_that_transformers_cannot_express_are_listed():
    model = build_tiny_model(generation={"top_k": 3, "presence_penalty": 0.5})
    assert generation.list_unexported_keywords(model) == ["presence_penalty"]
