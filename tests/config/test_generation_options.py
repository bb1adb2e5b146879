"""Validation and precedence of the keywords of `generate`."""

import pytest

import zoo
from support import ROOT, build_tiny_model, raises_zoo_error, run_cli
from zoo.config import training_options
from zoo.config.generation_keywords import FOREIGN_OPTION_NAMES
from zoo.config.generation_options import list_keywords


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "top_p: must be less than or equal to 1"),
        ({"beams": 0}, "beams: must be greater than or equal to 1"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "nan"),
        ({"top_k": True}, "top_k"),
        ({"max_new_tokens": "3"}, "max_new_tokens"),
        ({"max_total_tokens": 1}, "max_total_tokens=1 leaves none"),
        ({"temprature": 1}, 'Did you mean "temperature"'),
        ({"num_beams": 2}, 'num_beams: unknown option. The equivalent option is "beams"'),
        ({"eos_token_id": 2}, '"stop_tokens"'),
        ({"do_sample": True}, '"temperature"'),
        ({"max_tokens": 2}, '"max_new_tokens"'),
        ({"beams": 2, "n": 3}, "beams"),
        ({"beams": 2, "top_k": 3}, "top_k: cannot be combined"),
        ({"length_penalty": 2}, '"beams"'),
        ({"stop": ""}, "stop"),
        ({"stop_tokens": [256]}, "id 256 is out of range"),
        ({"logit_bias": {999: 1}}, "id 999 is out of range"),
        ({"guards": ["phrase"]}, 'Did you mean "phrases"'),
        ({"draft": "ngrams"}, "ngrams"),
    ],
)
def test_an_invalid_option_is_rejected_before_the_model_runs(options, message):
    model = build_tiny_model()
    model.decoder.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with raises_zoo_error(message):
        model.generate("a", **options)


def test_a_foreign_flag_names_the_equivalent_flag():
    assert "equivalent flag is --temperature" in run_cli("generate", "gpt-tiny", "a", "--do-sample").stderr


def test_the_typed_keywords_are_exactly_the_built_in_keywords():
    registry = zoo.Registry()
    keywords = {name for name, entry in list_keywords(registry).items() if entry is None or entry.plugin == "gpt-zoo"}
    assert zoo.GenerationOptions.__optional_keys__ == keywords


def test_every_foreign_name_maps_to_a_keyword_and_is_not_one():
    keywords = list_keywords(zoo.Registry()).keys()
    assert keywords >= set(FOREIGN_OPTION_NAMES.values())
    assert keywords.isdisjoint(FOREIGN_OPTION_NAMES)


def test_beam_search_cannot_be_streamed():
    with raises_zoo_error("cannot be streamed"):
        build_tiny_model().stream("a", beams=2)


@pytest.mark.parametrize("prompt", [[1.5], [-1], None, ["a", "b"], "\ud800"])
def test_an_invalid_prompt_is_rejected(prompt):
    with raises_zoo_error("prompt"):
        build_tiny_model().generate(prompt)


def test_a_call_overrides_the_variants_defaults_and_none_disables_one():
    plain_model = build_tiny_model()
    model = build_tiny_model(generation={"top_k": 9, "max_new_tokens": 7, "seed": 1})
    assert model.generate("a") == plain_model.generate("a", top_k=9, max_new_tokens=7, seed=1)
    assert model.generate("a", top_k=None) == plain_model.generate("a", max_new_tokens=7)
    assert model.generate("a", beams=2) == plain_model.generate("a", beams=2, max_new_tokens=7)


def test_max_new_tokens_replaces_the_variants_max_total_tokens():
    model = build_tiny_model(generation={"max_total_tokens": 5})
    completion = model.generate("ab")
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")
    assert len(model.generate("ab", max_new_tokens=9).token_ids) == 9


def test_an_unknown_default_is_rejected_when_the_model_is_built():
    with raises_zoo_error("generation: top_kk: unknown option"):
        build_tiny_model(generation={"top_kk": 9})


class LowestAllowedId(zoo.Sampler):
    def __call__(self, logits, generator):
        return logits.isfinite().int().argmax(-1)


class BanIdsBelow(zoo.Processor):
    def __init__(self, *, first_id: int = 65):
        self.first_id = first_id

    def __call__(self, logits, token_ids):
        logits[:, : self.first_id] = float("-inf")
        return logits


def test_samplers_and_processors_can_be_classes_or_instances():
    model = build_tiny_model()
    assert model.generate("a", sampler=LowestAllowedId, processors=[BanIdsBelow], max_new_tokens=2).text == "AA"
    instances = {"sampler": LowestAllowedId(), "processors": [BanIdsBelow(first_id=66)]}
    assert model.generate("a", max_new_tokens=2, **instances).text == "BB"


def test_the_docs_list_every_keyword_and_every_foreign_name():
    generation_page = (ROOT / "docs/generation.md").read_text(encoding="utf-8")
    names_page = (ROOT / "docs/names.md").read_text(encoding="utf-8")
    assert [name for name in zoo.GenerationOptions.__optional_keys__ if f"`{name}`" not in generation_page] == []
    foreign_names = [*FOREIGN_OPTION_NAMES, *training_options.FOREIGN_OPTION_NAMES]
    assert [name for name in foreign_names if f"`{name}`" not in names_page] == []
