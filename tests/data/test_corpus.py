import tracemalloc
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, build_tiny_model, get_shared_path, raises_zoo_error
from support.chat_templates import build_chat, read_template
from support.datasets import tokenize_splits
from zoo.data.corpus import tokenize_dataset
from zoo.data.summary import DatasetSummary


def test_file_read_in_chunks_gives_the_tokens_of_the_whole_text(gpt2):
    path = get_shared_path("wikitext2-test.txt")
    assert tokenize_splits(gpt2, path)[0] == [*gpt2.tokenizer.encode(path.read_text()), 50256]


def test_cache_is_keyed_by_data_and_tokenizer_and_keeps_large_ids():
    Path("a.txt").write_text("70000 5")
    assert tokenize_splits(build_tiny_model(vocab_size=70001, tokenizer="ids"), "a.txt")[0] == [70000, 5]
    assert bytes(tokenize_splits(build_tiny_model(), "a.txt")[0]) == b"70000 5"
    Path("a.txt").write_text("70000 6")
    assert bytes(tokenize_splits(build_tiny_model(), "a.txt")[0]) == b"70000 6"


def test_single_text_gives_its_end_to_validation():
    train_ids, validation_ids = tokenize_splits(build_tiny_model(), ARITHMETIC_CORPUS, 0.1)
    assert bytes(train_ids + validation_ids).decode() == ARITHMETIC_CORPUS
    assert len(train_ids) == len(ARITHMETIC_CORPUS) * 9 // 10


def test_copies_of_a_document_are_in_one_split():
    documents = [f"document {number % 100}\n" for number in range(300)]
    splits = tokenize_splits(build_tiny_model(), documents, 0.1)
    train_lines, validation_lines = (set(bytes(token_ids).splitlines()) for token_ids in splits)
    assert not train_lines & validation_lines and 3 < len(validation_lines) < 20


def test_examples_of_one_chat_are_in_one_split():
    model = build_tiny_model(chat_template=read_template("Qwen-Qwen3-0.6B"))
    rows = [{"messages": [{"role": "system", "content": str(number)}, *build_chat()]} for number in range(20)]
    for split in tokenize_dataset(model, DatasetSummary(zoo.Data(rows)), 0.3):
        assert len(split.examples) == 3 * split.count_rows() > 0


def test_cleaning_reports_what_it_removed(caplog):
    token_ids, _ = tokenize_splits(build_tiny_model(), ["e\u0301  b\x07 \n"] * 2, clean=True)
    assert bytes(token_ids).decode() == "é b\n"
    assert "1 duplicate documents, 1 control and invisible characters, 2 characters of extra whitespace" in caplog.text


def test_memory_does_not_grow_with_the_text():
    model = build_tiny_model()
    peak_bytes = []
    for repeat_count in (50, 250):
        Path("a.txt").write_text(ARITHMETIC_CORPUS * repeat_count)
        tracemalloc.start()
        tokenize_dataset(model, DatasetSummary(zoo.Data("a.txt")), 0.1)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"too short", "too little to train on.*one block takes 65"),
        ("a.txt", "é".encode("latin-1") * 999, "a.txt is not UTF-8"),
        ("a.xlsx", b"PK", ".xlsx files are not supported"),
    ],
    ids=["blank", "short", "latin-1", "xlsx"],
)
def test_unusable_text_is_reported_before_anything_is_written(name, content, message):
    Path(name).write_bytes(content)
    with raises_zoo_error(message):
        zoo.train(build_tiny_model(), name, "run")
    assert not Path("run").exists()
