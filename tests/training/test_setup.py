import json
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, TINY, build_tiny_model, oracle, raises_zoo_error
from support.datasets import CHATML_TEMPLATE, prepare_run
from zoo.training.dry_run import describe_training_data

BPE_MODEL = TINY | {"tokenizer": {"type": "bpe", "size": 280}}


def build_pairs(count, long_count=0):
    return [{"prompt": str(number), "completion": "y" * (99 if number < long_count else 3)} for number in range(count)]


def test_rows_longer_than_block_size_are_skipped_and_counted(caplog):
    setup = prepare_run(build_tiny_model(), build_pairs(40, long_count=4))
    assert len(setup.train_dataset) + len(setup.validation_dataset) == 36
    assert "4 of 40 rows are longer than block_size=64" in caplog.text


def test_skipping_over_a_tenth_of_the_rows_is_an_error():
    with raises_zoo_error("5 of 40 rows are longer than block_size=64"):
        zoo.train(build_tiny_model(), build_pairs(40, long_count=5))


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_default_steps_cover_every_example(is_pretrained):
    model = build_tiny_model()
    if is_pretrained:
        model.load_report = None
    setup = prepare_run(model, build_pairs(1300), batch_size=1)
    assert setup.options.steps == len(setup.train_dataset) > 1000


def test_default_steps_on_plain_text_report_the_fraction_seen(caplog):
    setup = prepare_run(build_tiny_model(), ARITHMETIC_CORPUS, batch_size=1, block_size=4)
    assert f"covers {1e5 / len(setup.train_dataset):.3g}% of the training text" in caplog.text


def test_model_without_a_template_learns_a_chat_format_and_to_stop():
    rows = [{"instruction": str(number), "output": "Aye."} for number in range(40)]
    zoo.train(zoo.build(**TINY), rows, "run", steps=60, lr=0.01)
    answer = zoo.load("run").chat("77")
    assert (answer.text, answer.finish_reason) == ("Aye.", "stop")


def test_model_tuned_on_pairs_answers_through_chat():
    model = zoo.build(**TINY | {"chat_template": CHATML_TEMPLATE, "context_length": 96})
    zoo.train(model, build_pairs(40), steps=80, batch_size=8, lr=0.01)
    answer = model.chat("77")
    assert (answer.text, answer.finish_reason) == ("yyy", "stop")


def test_end_of_turn_token_becomes_a_stop_token(pretrained):
    pretrained("smollm2-135m-instruct").tokenizer.save(Path())
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": 0}))
    config = json.loads(Path("tokenizer_config.json").read_text())
    Path("tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<|endoftext|>"}))
    model = build_tiny_model(vocab_size=49152, tokenizer={"type": "hub", "source": "."})
    assert list(model.tokenizer.end_ids) == [0]
    prepare_run(model, build_pairs(10))
    assert model.variant.generation["stop_tokens"] == [model.tokenizer.special_tokens["<|im_end|>"]]


@pytest.mark.parametrize(
    ("tokenizer", "vocab_size"), [("chars", len(set(ARITHMETIC_CORPUS))), ({"type": "bpe", "size": 280}, 280)]
)
def test_learned_tokenizer_sets_the_vocabulary_and_is_saved_and_exported(tokenizer, vocab_size):
    model = zoo.build(**TINY | {"tokenizer": tokenizer})
    zoo.train(model, ARITHMETIC_CORPUS, "run", steps=2)
    reloaded = zoo.load("run")
    text = "12 and 7 make"
    assert reloaded.variant["vocab_size"] == vocab_size and reloaded.generate(text) == model.generate(text)
    exported_tokenizer = oracle.transformers.AutoTokenizer.from_pretrained(zoo.export(reloaded, "exported"))
    assert exported_tokenizer(text).input_ids == reloaded.tokenizer.encode(text)


@pytest.mark.parametrize("has_val_data", [False, True])
def test_bpe_is_not_learned_from_validation_text(has_val_data):
    validation_text = "zq " * 400
    data = (ARITHMETIC_CORPUS, validation_text) if has_val_data else (ARITHMETIC_CORPUS + validation_text,)
    model = prepare_run(zoo.build(**BPE_MODEL), *data).model
    assert len(model.tokenizer.encode("zq")) == 2 and len(model.tokenizer.encode(" make")) == 1


def test_character_vocabulary_includes_validation_and_template_characters():
    rows = [{"instruction": "a", "output": "b"}]
    setup = prepare_run(zoo.build(**TINY | {"tokenizer": "chars"}), rows, [{"instruction": "é", "output": "b"}])
    batch = next(setup.validation_dataset.iterate_batches(99, 1))
    assert setup.model.tokenizer.decode(batch.ids[0]) == "<|user|>\né\n<|assistant|>\nb"


@pytest.mark.parametrize(
    ("template", "row", "expected_reason"),
    [
        (None, {"prompt": "a", "completion": "b"}, None),
        (None, {"prompt": "a", "completion": "b", "system": "c"}, '"system" is no longer ignored'),
        (CHATML_TEMPLATE, {"prompt": "a", "completion": "b"}, "now go through the chat template"),
        (
            CHATML_TEMPLATE,
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            "mask",
        ),
    ],
    ids=["unchanged", "system", "template", "mask"],
)
def test_change_from_format1_tokens_is_described(template, row, expected_reason):
    model = build_tiny_model(context_length=128)
    model.tokenizer.chat_template = template
    reason = prepare_run(model, [row], [row]).describe_format1_mismatch()
    assert reason is None if expected_reason is None else expected_reason in reason


def test_dry_run_reports_the_format_the_counts_and_a_marked_example():
    rows = [{"prompt": "ab", "completion": "cde", "id": 1}]
    report = describe_training_data(build_tiny_model(), rows, rows, [])
    assert (report.format, report.unused_columns, report.example) == ("prompt/completion", ["id"], "ab⟦cde\n⟧")
    assert (report.train.tokens, report.train.trained_tokens) == (6, 4)
    assert "Training: 1 sequences, 6 tokens, 4 in the loss" in str(report)
