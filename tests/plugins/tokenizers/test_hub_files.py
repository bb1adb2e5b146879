"""The layouts of tokenizer files that hub repositories have, compared with transformers."""

import json
import pickle
import random
from pathlib import Path

import pytest
import tokenizers
import transformers

from support import raises_zoo_error
from support.sentencepiece_vocabulary import write_llama_tokenizer
from zoo_plugins.tokenizers.hub import HubTokenizer

SAMPLE_TEXT = "Hi there, it'S 1984: e\u0301clair\n\n  and 中文"
BASE_VOCAB_SIZE = 280


def write_json_files(**contents):
    for stem, content in contents.items():
        Path(f"{stem}.json").write_text(json.dumps(content))


def write_bpe_files(model_type="gpt2"):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([SAMPLE_TEXT] * 2, vocab_size=BASE_VOCAB_SIZE, special_tokens=["<|endoftext|>"])
    assert backend.get_vocab_size() == BASE_VOCAB_SIZE
    backend.save_model(".")
    write_json_files(config={"model_type": model_type})


def assert_matches_transformers(text):
    """Check the tokenizer in the working directory, also after saving it, and return it."""
    reference = transformers.AutoTokenizer.from_pretrained(".")
    original = HubTokenizer(source=".")
    Path("copy").mkdir()
    original.save(Path("copy"))
    for tokenizer in (original, HubTokenizer(source="copy")):
        token_ids = tokenizer.encode(text)
        assert token_ids == reference(text).input_ids
        assert tokenizer.decode(token_ids, skip_special=True) == reference.decode(token_ids, skip_special_tokens=True)
        assert tokenizer.template_tokens == reference.special_tokens_map
        assert tokenizer.chat_template == reference.chat_template
    assert transformers.AutoTokenizer.from_pretrained("copy")(text).input_ids == token_ids
    return original


@pytest.mark.parametrize("options", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_prefix_space_follows_the_config(options):
    write_llama_tokenizer(".", **options)
    assert_matches_transformers("Hello</s>world<s> and  more")


def test_added_tokens_file_extends_the_vocabulary():
    write_bpe_files()
    write_json_files(
        added_tokens={"<|sep|>": BASE_VOCAB_SIZE + 1, "<|startoftext|>": BASE_VOCAB_SIZE},
        special_tokens_map={"bos_token": "<|startoftext|>"},
    )
    tokenizer = assert_matches_transformers("<|startoftext|>H<|sep|>")
    assert len(tokenizer.encode("<|startoftext|>H<|sep|>")) == 3


def test_added_tokens_decoder_extends_the_vocabulary():
    write_bpe_files()
    entries = {
        BASE_VOCAB_SIZE: {"content": "<|user|>", "special": True, "rstrip": True},
        BASE_VOCAB_SIZE + 1: {"content": "<think>", "special": False},
    }
    write_json_files(tokenizer_config={"added_tokens_decoder": entries})
    assert_matches_transformers("<|user|>\nHi<think> there")


def test_added_token_with_a_conflicting_id_is_announced(caplog):
    write_bpe_files()
    write_json_files(added_tokens={"<|sep|>": BASE_VOCAB_SIZE + 5})
    assert_matches_transformers("a<|sep|>")
    assert f"is listed with id {BASE_VOCAB_SIZE + 5}" in caplog.text


@pytest.mark.parametrize("tools", [None, [{"name": "search"}]])
def test_tool_use_template_renders_chats_that_have_tools(tools):
    templates = {"default": "\n{{ messages[0].content }}\n ", "tool_use": "{{ tools[0].name }}:\n\n"}
    write_llama_tokenizer(".", chat_template=[{"name": name, "template": text} for name, text in templates.items()])
    reference = transformers.AutoTokenizer.from_pretrained(".")
    arguments = {"conversation": [{"role": "user", "content": "Hi"}], "tools": tools, "tokenize": False}
    rendered_text = reference.apply_chat_template(chat_template=HubTokenizer(source=".").chat_template, **arguments)
    assert rendered_text == reference.apply_chat_template(**arguments)


def test_special_tokens_map_takes_precedence_over_a_legacy_tokenizer_config():
    write_llama_tokenizer(".", eos_token="<unk>")
    write_json_files(special_tokens_map={"eos_token": {"content": "</s>"}})
    assert assert_matches_transformers("Hi").end_ids == [2]


def test_tokenizer_class_supplies_the_default_bos_token():
    write_llama_tokenizer(".")
    write_json_files(tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"})
    assert assert_matches_transformers("Hi").template_tokens["bos_token"] == "<s>"


def test_null_chat_template_does_not_hide_the_template_file():
    write_llama_tokenizer(".", chat_template=None)
    Path("chat_template.jinja").write_text("{{ messages }}")
    assert assert_matches_transformers("Hi").chat_template == "{{ messages }}"


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2", "qwen3"])
def test_vocabulary_and_merges_files_suffice(model_type):
    write_bpe_files(model_type)
    assert_matches_transformers(SAMPLE_TEXT + "<|endoftext|>")


def test_vocabulary_and_merges_files_of_an_unknown_class_are_rejected():
    write_bpe_files("openai-gpt")
    with raises_zoo_error("do not define the pre-tokenizer"):
        HubTokenizer(source=".")


@pytest.mark.parametrize(
    "options", [{"legacy": False}, {"legacy": True}, {"tokenizer_class": "PreTrainedTokenizerFast"}]
)
def test_segments_and_continuations_on_a_sentencepiece_vocabulary(options):
    write_llama_tokenizer(".", **options)
    tokenizer = pickle.loads(pickle.dumps(HubTokenizer(source=".")))
    token_bytes = tokenizer.token_bytes()
    rng = random.Random(0)
    for _ in range(100):
        segments = rng.choices(["a", " the", "\n", "  ", "🙂", "", 1, 2], k=rng.randint(1, 6))
        text = "".join({1: "<s>", 2: "</s>"}.get(segment, segment) for segment in segments)
        assert tokenizer.encode_segments(segments) == tokenizer.encode_piece(text)
        continuation_ids = tokenizer.encode_continuation(text)
        assert b"".join(token_bytes[token_id] for token_id in continuation_ids) == text.encode()
        assert not {1, 2} & set(continuation_ids)
