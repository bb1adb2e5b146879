import pytest

import zoo
from support.format1 import assert_stored_logits, read_expected

MODELS = ["float", "rotary", "encoder_decoder", "templated", "int8", "int4", "sparse", "adapter", "chars", "bpe"]


@pytest.mark.parametrize("name", MODELS)
def test_saved_model_gives_the_stored_logits_and_token_ids(name):
    directory = f"models/{name}"
    model = zoo.load(directory)
    assert model.load_report.initialized == []
    assert model.load_report.dropped == []
    assert_stored_logits(model, directory)
    assert model.tokenizer.encode("12 and 7 make 19.") == read_expected("token_ids")[directory]


@pytest.mark.parametrize("name", MODELS)
def test_saved_model_survives_another_save(name):
    zoo.load(f"models/{name}").save("copy")
    assert_stored_logits(zoo.load("copy"), f"models/{name}")
