"""Tokenizers in GGUF files, in both directions, compared with llama.cpp."""

import json
from pathlib import Path

import gguf
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

import zoo
from support import build_tiny_model, get_shared_path, raises_zoo_error
from support.gguf import LLAMA_PARTS, SAMPLE_TEXT, start_llama_server
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, VOCABULARY_FILE, write_llama_tokenizer
from zoo_plugins.gguf.tokenizer import GGUFTokenizer
from zoo_plugins.gguf.vocabulary_format import PRE_TOKENIZERS
from zoo_plugins.tokenizers.hub_backend import build_byte_level_pre_tokenizer

MIXED_TEXT = SAMPLE_TEXT + " I'M CamelCase's 1234567 a/b\r\n\r\n...!\n/ x\u0301y   "
END_TOKENS = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]


def build_model_with_bpe(pre_tokenizer=PRE_TOKENIZERS[0], normalizer=None):
    """Train the merges without splitting, so that each pre-tokenizer gives other ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512, special_tokens=END_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator([MIXED_TEXT[index : index + 2] for index in range(len(MIXED_TEXT))], trainer)
    steps = build_byte_level_pre_tokenizer(pre_tokenizer.pattern)
    if pre_tokenizer.splits_digits:
        steps = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), steps])
    backend.pre_tokenizer = steps
    backend.model.ignore_merges = pre_tokenizer.ignores_merges
    backend.normalizer = normalizer
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save("tokenizer.json")
    return build_tiny_model(**LLAMA_PARTS, vocab_size=512, tokenizer={"type": "hub", "source": str(Path.cwd())})


def test_sentencepiece_vocabulary_gives_the_ids_of_llama_cpp_test_cases():
    tokenizer = GGUFTokenizer(source=str(get_shared_path(VOCABULARY_FILE)))
    texts = get_shared_path(f"{VOCABULARY_FILE}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected_lines = get_shared_path(f"{VOCABULARY_FILE}.out").read_text().split("\n")[:-1]
    for text, line in zip(texts, expected_lines, strict=True):
        assert tokenizer.encode(text) == [1, *map(int, line.split())]
        assert tokenizer.decode(tokenizer.encode_piece(text)) == text


def test_vocabulary_without_weights_is_not_a_model():
    with raises_zoo_error("it is a vocabulary"):
        zoo.load(get_shared_path(VOCABULARY_FILE))


def test_sentencepiece_vocabulary_exports_and_imports(caplog):
    model = build_tiny_model(**LLAMA_PARTS, vocab_size=LLAMA_VOCAB_SIZE, tokenizer=write_llama_tokenizer("llama"))
    path = zoo.export(model, "model.gguf", "gguf")
    with start_llama_server(path) as send_request:
        assert send_request("tokenize", content=MIXED_TEXT, add_special=True)["tokens"] == model.tokenizer.encode(
            MIXED_TEXT
        )
    assert "whitespace next to a special token" in caplog.text
    assert zoo.load(path).tokenizer.encode("a</s>b") == model.tokenizer.encode("a</s>b")


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=lambda pre_tokenizer: pre_tokenizer.names[0])
def test_every_pre_tokenizer_gives_the_ids_of_llama_cpp(pre_tokenizer):
    model = build_model_with_bpe(pre_tokenizer)
    path = zoo.export(model, "model.gguf", "gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == pre_tokenizer.names[0]
    text = MIXED_TEXT.replace("\u0301", "") + "<|eot_id|> a"
    with start_llama_server(path) as send_request:
        expected_ids = send_request("tokenize", content=text, add_special=True)["tokens"]
    imported_tokenizer = zoo.outline(path).tokenizer
    assert model.tokenizer.encode(text) == imported_tokenizer.encode(text) == expected_ids
    assert imported_tokenizer.vocab_size == model.tokenizer.vocab_size


def test_eos_token_of_the_chat_template_is_the_eos_id():
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": "<|eot_id|>"}))
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1, 2]}))
    path = zoo.export(build_model_with_bpe(), "model.gguf", "gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.eos_token_id"].contents() == 2
    assert zoo.outline(path).tokenizer.end_ids == [2, 0, 1]


def test_end_of_turn_token_of_the_chat_template_ends_generation():
    Path("tokenizer_config.json").write_text(json.dumps({"eos_token": END_TOKENS[0], "chat_template": "<|eot_id|>"}))
    assert zoo.outline(zoo.export(build_model_with_bpe(), "model.gguf", "gguf")).tokenizer.end_ids == [0, 2]


def test_lost_nfc_normalization_is_announced_and_restored_on_import(caplog):
    model = build_model_with_bpe(normalizer=normalizers.NFC())
    path = zoo.export(model, "model.gguf", "gguf")
    assert "normalization form NFC" in caplog.text
    assert zoo.outline(path).tokenizer.encode("e\u0301") == model.tokenizer.encode("é")


def test_tokenizer_that_changes_ordinary_text_is_rejected():
    with raises_zoo_error("llama.cpp has no Lowercase step"):
        zoo.export(build_model_with_bpe(normalizer=normalizers.Lowercase()), "model.gguf", "gguf")


def test_added_token_beyond_the_embedding_is_omitted(caplog):
    tokenizer = write_llama_tokenizer("llama", pad_token="<pad>")
    model = build_tiny_model(**LLAMA_PARTS, vocab_size=LLAMA_VOCAB_SIZE, tokenizer=tokenizer)
    reader = gguf.GGUFReader(zoo.export(model, "model.gguf", "gguf"))
    assert "tokenizer.ggml.padding_token_id" not in reader.fields
    assert "ids from 32000 have no embedding" in caplog.text


def test_phi3_tokens_strip_the_whitespace_after_them():
    entries = {
        2: {"content": "</s>", "special": True, "rstrip": True},
        LLAMA_VOCAB_SIZE: {"content": "<|endoftext|>", "special": True},
    }
    tokenizer = write_llama_tokenizer("llama", added_tokens_decoder=entries, tokenizer_class="PreTrainedTokenizerFast")
    build_tiny_model(**LLAMA_PARTS, vocab_size=LLAMA_VOCAB_SIZE + 1, tokenizer=tokenizer).save("Phi-3-tiny")
    path = zoo.export("Phi-3-tiny", "model.gguf", "gguf")
    assert b"tokenizer.huggingface.json" not in path.read_bytes()
    text = "a</s>\nb<|endoftext|>\nc"
    with start_llama_server(path) as send_request:
        assert send_request("tokenize", content=text)["tokens"] == zoo.outline(path).tokenizer.encode_piece(text)
