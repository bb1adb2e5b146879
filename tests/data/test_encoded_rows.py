import pytest
import torch

import zoo
from support import build_tiny_model, raises_zoo_error
from support.datasets import prepare_run

ROWS = [{"Review": "ab", "stars": 1}, {"Review": "cdef", "stars": 0.5}]


def build_batch(encode_row, rows=ROWS):
    trainer = type("RowTrainer", (zoo.Trainer,), {"encode_row": lambda _, row, tokenizer: encode_row(row, tokenizer)})
    setup = prepare_run(build_tiny_model(), rows, rows, trainer=trainer)
    return next(setup.validation_dataset.iterate_batches(10**6, 9))


def test_values_arrive_in_extras_with_padding_masks():
    batch = build_batch(lambda row, tokenizer: {"review": tokenizer.encode(row["Review"]), "stars": row["stars"]})
    assert batch.extras["review"].tolist() == [[*b"ab", 0, 0], [*b"cdef"]]
    assert batch.extras["review_mask"].sum(1).tolist() == [2, 4]
    assert batch.extras["stars"].tolist() == [1.0, 0.5] and batch.extras["stars"].dtype == torch.float32
    assert batch.extras["stars_mask"].tolist() == [True, True]
    assert batch.ids.shape == (2, 1) and not batch.scored.any()


def test_ids_are_also_the_text_of_the_batch():
    batch = build_batch(lambda row, tokenizer: {"ids": tokenizer.encode(row["review"])})
    assert batch.ids.tolist() == [[*b"ab", 0, 0], [*b"cdef"]]
    assert batch.targets.tolist() == [[*b"b", -100, -100, -100], [*b"def", -100]]


def test_row_without_ids_keeps_its_standard_encoding():
    batch = build_batch(lambda row, _: {"reward": row["reward"]}, [{"prompt": "a", "completion": "b", "reward": 2}])
    assert batch.ids.tolist() == [[*b"ab"]] and batch.targets.tolist() == [[*b"b\n"]]


def test_trainer_that_tokenizes_rows_itself_may_use_standard_columns_freely():
    rows = [{"messages": [{"role": "user", "content": "ab"}]}]
    batch = build_batch(lambda row, tokenizer: {"prompt": tokenizer.encode(row["messages"][0]["content"])}, rows)
    assert batch.extras["prompt"].tolist() == [[*b"ab"]] and not batch.scored.any()


@pytest.mark.parametrize(
    ("encode_row", "message"),
    [
        (lambda row, _: {"label": row["label"]}, 'row 1: there is no column "label"'),
        (lambda row, _: {"label": int(row["review"])}, "row 1: invalid literal"),
        (lambda row, _: {"label": row["review"]}, 'row 1: encode_row must return numbers, and "label" is'),
        (lambda row, _: {row["review"]: 1}, "row 2: encode_row must return the same keys"),
        (lambda row, _: {"ids": [300]}, "token id 300, and vocab_size is 256"),
        (lambda row, _: {"tokens": [1] * 65}, "4 of 4 rows are longer than block_size=64"),
    ],
)
def test_invalid_result_is_reported_with_its_row(encode_row, message):
    with raises_zoo_error(message):
        build_batch(encode_row)
