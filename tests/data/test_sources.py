import bz2
import csv
import gzip
import json
import lzma
import random
import tracemalloc
from compression import zstd
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import zoo
from support import raises_zoo_error
from support.datasets import write_json_lines
from zoo.data import json_reader

TEXTS = ["first, with a comma", 'second "quoted"\nline', "third é"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSON_LINES = "\n".join(map(json.dumps, ROWS))
CSV_BODY = '1,"first, with a comma"\n2,"second ""quoted""\nline"\n3,third é\n'


def read_texts(source, column=None, **options):
    return [row.get("text") for row in zoo.Data(source, column, **options)]


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.JSONL", "\ufeff" + "\r\n\r\n".join(json.dumps({"Text": text}) for text in TEXTS) + "\r\n"),
        ("a.json", JSON_LINES),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(TEXTS)),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("a.json.zst", zstd.compress(json.dumps(ROWS).encode())),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES.encode())),
        ("a.csv.xz", lzma.compress(f"id,text\n{CSV_BODY}".encode())),
        ("a.csv", f"id,text\n{CSV_BODY}"),
        ("a.csv", f"sep=,\nid,text\n{CSV_BODY}"),
        ("a.csv", f"Ticket export\n\nid,text\n{CSV_BODY}"),
        ("a.csv", f"Ticket export,\nExported on 1 March, 2026\n,\nid,text\n{CSV_BODY}"),
        ("a.csv", '\ufeffID; Text\r\n1;first, with a comma\r\n\r\n2;"second ""quoted""\r\nline"\r\n3;third é'),
        ("a.csv", 'text\nfirst, with a comma\n"second ""quoted""\nline"\nthird é\n'),
        ("a.tsv", 'text\tid\nfirst, with a comma\t1\n"second ""quoted""\nline"\t2\nthird é\t3\n\t\n'),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_table_variants_give_the_same_texts(name, content):
    assert read_texts(write_file(name, content)) == TEXTS


@pytest.mark.parametrize("texts", [['"Open quote', "middle", 'close quote"'], ['"Hello," she said.', 'a 5" nail']])
def test_tsv_written_without_quoting_keeps_its_quotes(texts):
    content = "text\tid\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read_texts(write_file("a.tsv", content)) == texts


def test_data_cell_that_equals_a_column_name_is_not_a_header():
    assert read_texts(write_file("a.csv", "body,kind\nhello,text\nbye,text\n"), "body") == ["hello", "bye"]
    assert list(next(iter(zoo.Data("a.csv"))).fields) == ["body", "kind"]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_random_tables_round_trip_through_csv(delimiter):
    rng = random.Random(0)
    cells = ["".join(rng.choices('ab ,;\t|"\né', k=rng.randint(0, 6))) + "x" for _ in range(300)]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "id"), *((cell, 1) for cell in cells)])
    assert read_texts("a.csv") == cells


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 33])
def test_json_array_is_read_correctly_at_any_chunk_size(chunk_size, monkeypatch):
    monkeypatch.setattr(json_reader, "CHUNK_CHARACTERS", chunk_size)
    rows = [{"text": "é\U0001f642 ],\\" * index, "values": [-1.5e-10, None, True, 10**index]} for index in range(30)]
    assert [row.fields for row in zoo.Data(write_file("a.json", json.dumps(rows, indent=1)))] == rows


def test_json_array_is_read_in_bounded_memory():
    peak_bytes = []
    for row_count in (5_000, 20_000):
        write_file("a.json", json.dumps([{"text": "word " * 200}] * row_count))
        tracemalloc.start()
        assert sum(1 for _ in zoo.Data("a.json")) == row_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


def test_numbers_are_text_as_written():
    assert read_texts(write_file("a.jsonl", '{"text": 5}\n{"text": 1.50}')) == ["5", "1.50"]


def test_encoding_is_passed_to_open():
    write_file("a.csv", f"id,text\n{CSV_BODY}".encode("utf-16"))
    assert read_texts("a.csv", encoding="utf-16") == TEXTS
    with raises_zoo_error("a.csv is not UTF-8 text.*--encoding"):
        read_texts("a.csv")
    with raises_zoo_error('"utf-99" is not a known text encoding'):
        read_texts("a.csv", encoding="utf-99")


@pytest.mark.parametrize("column", [["prompt=Ticket", "completion=Reply"], {"prompt": "Ticket", "completion": "Reply"}])
def test_column_mapping_renames_columns_below_a_title(column):
    [row] = zoo.Data(write_file("a.csv", "Support tickets\nTicket,Reply,Agent\nHelp,Sure,Ann\n"), column)
    assert row.fields == {"prompt": "Help", "completion": "Sure", "agent": "Ann"}


def test_table_objects_give_the_same_texts():
    import datasets
    import pandas

    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, "a.parquet")
    for source in ("a.parquet", table, pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)):
        assert read_texts(source) == TEXTS
    with raises_zoo_error('row 2: "text" cannot be null'):
        read_texts(pandas.DataFrame({"text": ["a", None]}))
    with raises_zoo_error("one split"):
        zoo.Data(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))


def test_hf_prefix_opens_a_dataset_through_the_datasets_library(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("set").mkdir()
    write_json_lines("set/test.jsonl", ROWS)
    assert read_texts("hf:./set@test") == TEXTS


@pytest.mark.parametrize("source", ["notes", "notes/**/*.[tTm]*"])
def test_directories_and_globs_skip_hidden_files_and_run_directories(source):
    for directory in ("notes/.git", "notes/run"):
        Path(directory).mkdir(parents=True)
    names = ["a.txt", "b.md", "c.TXT", ".git/d.txt", "e.png", "run/run.json", "run/log.txt"]
    for name, text in zip(names, [*TEXTS, "no", "no", "{}", "no"], strict=True):
        write_file(f"notes/{name}", "\ufeff" + text.replace("\n", "\r\n"))
    assert ["".join(row.iterate_chunks()) for row in zoo.Data(source)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json, line 2: not valid JSON"),
        ("a.jsonl", "[" * 200_000, "nested too deeply"),
        ("a.jsonl", '{"text": true}', 'line 1: "text" cannot be True'),
        ("a.jsonl", '{"text": "a", "Text": "b"}', 'repeats a column: "text" and "Text"'),
        ("a.csv", "text,Text\na,b", 'repeats a column: "text" and "Text"'),
        ("a.csv", "text,id\na,1\nb,2,3", "line 3: the row has 3 fields"),
        ("a.csv", 'text,id\n"a,1\nb,2', "line 2: not valid CSV"),
        ("a.tsv", 'text\n"a\nb\nc"', "ambiguous: it has 1 rows if quotes delimit fields, and 3"),
        ("a.csv", "text\na".encode("utf-16-le"), "not UTF-8 text: it has NUL"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())[:-9], "cannot read a.jsonl.gz"),
        ("a.jsonl.zst", b"not zstd", "cannot read a.jsonl.zst"),
        ("a.parquet", b"not parquet", "cannot read a.parquet"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_malformed_file_is_reported_with_its_location(name, content, message):
    with raises_zoo_error(message):
        read_texts(write_file(name, content))
