import random

import pytest

import zoo
from support import SEQ2SEQ, build_tiny_model, get_losses
from support.datasets import prepare_run
from zoo.data.batches import PackedDataset
from zoo.data.corpus import tokenize_dataset
from zoo.data.packing import PackingLimits, pack_examples
from zoo.data.summary import DatasetSummary

UNEVEN_PAIRS = [{"prompt": f"{number}:", "completion": "ab" * (1 + number * 7 % 29)} for number in range(80)]


def build_batch(model, rows):
    train_split, _ = tokenize_dataset(model, DatasetSummary(zoo.Data(rows)), 0)
    return next(PackedDataset(train_split, 64).iterate_batches(10**6, 9))


def test_packed_texts_neither_attend_to_nor_predict_one_another():
    batch = build_batch(build_tiny_model(), ["a b\n", "c d\n"])
    assert batch.targets.tolist() == [[*b" b\n", -100, *b" d\n"]]
    assert batch.documents.tolist() == [[1] * 4 + [2] * 3]


def test_only_the_completion_and_its_eos_token_are_scored(gpt2):
    rows = [{"prompt": "Say: ", "completion": "yes"}, {"prompt": "A longer prompt:", "completion": " no"}]
    scored_texts = [gpt2.tokenizer.decode(targets[targets >= 0]) for targets in build_batch(gpt2, rows).targets]
    assert scored_texts == [" yes<|endoftext|>", " no<|endoftext|>"]


def test_source_goes_to_the_encoder_and_target_to_the_decoder():
    rows = [{"source": "abc", "target": "x"}, {"source": "d", "target": "yz"}]
    batch = build_batch(build_tiny_model(**SEQ2SEQ), rows)
    assert batch.source_mask.sum(1).tolist() == [3, 1]
    assert batch.targets.tolist() == [[*b"x\n", -100], [*b"yz\n"]]


def test_packing_keeps_every_example_and_respects_its_limits():
    rng = random.Random(0)
    for _ in range(300):
        row_multiple = rng.choice([1, 2, 4])
        lengths = [rng.randint(1, 100) for _ in range(row_multiple * rng.randint(1, 12))]
        micro_batch_size = rng.randint(1, 8)
        rows = pack_examples(lengths, PackingLimits(128, micro_batch_size, micro_batch_size * 100, row_multiple))
        row_length = max(sum(lengths[index] for index in row) for row in rows)
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        assert all(rows) and len(rows) % row_multiple == 0 and row_length <= 128
        assert min(len(rows) // row_multiple, micro_batch_size) * row_length <= micro_batch_size * 100


def test_packing_reduces_padding():
    position_counts = {}
    for packing in (False, True):
        dataset = prepare_run(build_tiny_model(), UNEVEN_PAIRS, packing=packing).train_dataset
        position_counts[packing] = sum(dataset.get_training_batch(step, 16, 0).ids.numel() for step in range(4))
    assert position_counts[True] < 0.65 * position_counts[False]


@pytest.mark.parametrize("position", ["learned", "alibi"])
def test_packed_training_equals_padded_training(position):
    padded, packed = (
        zoo.train(build_tiny_model(position=position), UNEVEN_PAIRS, steps=3, batch_size=12, packing=packing)
        for packing in (False, True)
    )
    assert get_losses(packed) == pytest.approx(get_losses(padded), abs=1e-5)
    assert packed.val_loss == pytest.approx(padded.val_loss, abs=1e-5)


def test_examples_are_not_packed_for_a_trainer_that_does_not_support_it():
    class RowTrainer(zoo.Trainer):
        pass

    dataset = prepare_run(build_tiny_model(), UNEVEN_PAIRS, trainer=RowTrainer).train_dataset
    assert len(dataset.get_training_batch(0, 16, 0).ids) == 16
