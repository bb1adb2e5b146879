"""The tokenizers of real hub models."""

import random

import pytest
import tiktoken
import transformers

import zoo
from support import build_tiny_model, raises_zoo_error, require_hub
from zoo.generation.text import Detokenizer

FRAGMENTS = [*"abcXYZ 012\n\t'.,{}é中🙂", "  ", "'s", " the", "\r\n", "e\u0301", "1984", "<|endoftext|>"]
RNG = random.Random(0)
TEXTS = ["".join(RNG.choices(FRAGMENTS, k=RNG.randint(1, 20))) for _ in range(300)]


def load_tokenizer(name, **overrides):
    require_hub()
    return zoo.outline(name, **overrides).tokenizer


@pytest.mark.parametrize(
    "name", ["gpt2", "openai-gpt", "pythia-70m", "smollm2-135m-instruct", "t5-small", "bart-large-cnn"]
)
def test_ids_equal_transformers(name):
    tokenizer = load_tokenizer(name)
    # For SmolLM2, AutoTokenizer omits the digit splitting that the model's tokenizer.json has.
    loader = transformers.PreTrainedTokenizerFast if name.startswith("smollm2") else transformers.AutoTokenizer
    reference = loader.from_pretrained(zoo.outline(name).variant.weights.partition("@")[0])
    assert [tokenizer.encode(text) for text in TEXTS] == reference(TEXTS).input_ids


def test_gpt2_vocabulary_comes_from_the_hub_and_not_from_tiktoken(monkeypatch):
    monkeypatch.setattr(tiktoken.load, "read_file", lambda path: pytest.fail(f"tiktoken fetched {path}"))
    assert load_tokenizer("gpt2").encode("Once upon a time") == [7454, 2402, 257, 640]


def test_gpt2_tokenizer_rejects_another_vocabulary():
    with raises_zoo_error("does not have GPT-2's vocabulary"):
        load_tokenizer("gpt2", **{"tokenizer.source": "HuggingFaceTB/SmolLM2-135M-Instruct"})


@pytest.mark.parametrize("name", ["gpt2", "pythia-70m"])
def test_special_token_is_encoded_as_one_id_and_can_be_skipped(name):
    tokenizer = load_tokenizer(name)
    token_ids = tokenizer.encode("a<|endoftext|>b")
    assert token_ids[1:2] == list(tokenizer.end_ids)
    assert tokenizer.decode(token_ids) == "a<|endoftext|>b"
    assert tokenizer.decode(token_ids, skip_special=True) == "ab"
    assert token_ids[1] not in tokenizer.encode_piece("a<|endoftext|>b", special=False)


@pytest.mark.parametrize(("name", "lossless"), [("gpt2", True), ("openai-gpt", False), ("t5-small", False)])
def test_lossless_matches_the_round_trip(name, lossless):
    tokenizer = load_tokenizer(name)
    assert tokenizer.lossless == lossless
    assert all(tokenizer.decode(tokenizer.encode_piece(text)) == text for text in TEXTS) == lossless


@pytest.mark.parametrize("name", ["gpt2", "smollm2-135m-instruct", "t5-small", "openai-gpt"])
def test_streamed_deltas_join_to_the_decoded_text(name):
    tokenizer = load_tokenizer(name)
    prompt_ids = tokenizer.encode_piece("Once upon")
    for token_ids in map(tokenizer.encode_piece, TEXTS):
        stream = Detokenizer(tokenizer, prompt_ids, skip_special=False)
        deltas = [
            stream.add_tokens([token_id], last=count == len(token_ids)) for count, token_id in enumerate(token_ids, 1)
        ]
        assert tokenizer.decode(prompt_ids) + "".join(deltas) == tokenizer.decode(prompt_ids + token_ids)


def test_ids_beyond_the_tokenizer_are_never_generated():
    completion = build_tiny_model(vocab_size=1000).generate("a", temperature=5, seed=0, max_new_tokens=50)
    assert max(completion.token_ids) < 256


def test_ids_beyond_the_tokenizer_decode_to_nothing():
    assert load_tokenizer("pythia-70m").decode([50300]) == ""


def test_ids_beyond_the_embedding_are_rejected():
    with raises_zoo_error("195.*vocab_size.*128"):
        build_tiny_model(vocab_size=128).generate("é")
