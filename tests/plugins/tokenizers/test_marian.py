import shutil
from pathlib import Path

import pytest
import torch
import transformers

import zoo
from support.families import create_checkpoint
from zoo_plugins.tokenizers.marian import MarianTokenizer

TEXTS = ["the  cat ran", ">>de<< a dog, 猫", "die Katze</s> rennt", ""]

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


@pytest.fixture(autouse=True)
def tokenizer_files():
    shutil.copytree(MarianTokenizer.example_options["source"], "marian")


@pytest.mark.parametrize("text", TEXTS)
def test_source_and_target_ids_equal_transformers(text):
    tokenizer = MarianTokenizer(source="marian")
    reference = transformers.MarianTokenizer.from_pretrained("marian")
    assert tokenizer.encode(text) == reference(text).input_ids
    target_ids = tokenizer.encode_piece(text)
    assert target_ids == reference(text_target=text, add_special_tokens=False).input_ids


def test_decoding_equals_transformers():
    tokenizer = MarianTokenizer(source="marian")
    token_ids = [*tokenizer.encode_piece("die Katze rennt"), *tokenizer.end_ids]
    expected_text = transformers.MarianTokenizer.from_pretrained("marian").decode(token_ids, skip_special_tokens=True)
    assert tokenizer.decode(token_ids, skip_special=True) == expected_text == "die Katze rennt"


@torch.no_grad()
def test_tokenizer_survives_saving_and_export():
    create_checkpoint("marian", Path("marian"))
    model = zoo.load("marian")
    expected_ids = model.tokenizer.encode(TEXTS[0])
    model.save("saved")
    assert zoo.load("saved").tokenizer.encode(TEXTS[0]) == expected_ids
    assert transformers.AutoTokenizer.from_pretrained(zoo.export(model, "exported"))(TEXTS[0]).input_ids == expected_ids
