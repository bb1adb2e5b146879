"""Runs that were interrupted under format 1 still open and resume."""

import pytest

import zoo
from support import raises_zoo_error
from support.format1 import TRAINING_OPTIONS, assert_stored_logits, read_expected

RUNS = {
    "text": (lambda: zoo.build("fixture"), "text.txt", {}),
    "muon": (lambda: zoo.build("fixture"), "text.txt", {"optimizer": "muon"}),
    "bpe": (lambda: zoo.build("fixture", tokenizer={"type": "bpe", "size": 280}), "text.txt", {}),
    "lora": (lambda: zoo.load("models/float"), "text.txt", {"lora": True, "lora_rank": 2}),
    "chat": (lambda: zoo.load("models/float"), "chat.jsonl", {}),
    "pairs": (lambda: zoo.load("models/templated"), "pairs.jsonl", {"chat_template": False}),
}


@pytest.mark.parametrize("name", RUNS)
def test_interrupted_run_opens_as_a_model(name):
    assert_stored_logits(zoo.load(f"runs/{name}"), f"runs/{name}")


@pytest.mark.parametrize("name", RUNS)
def test_resumed_run_matches_the_uninterrupted_run(name):
    create_model, data, options = RUNS[name]
    result = zoo.train(create_model(), data, f"runs/{name}", resume=True, **TRAINING_OPTIONS, **options)
    losses = [line["loss"] for line in result.history if "loss" in line]
    assert losses == pytest.approx(read_expected("losses")[name], abs=1e-4)
    assert_stored_logits(result.model, f"runs/{name}/finished", atol=2e-3)


def test_run_that_would_now_train_on_other_tokens_says_how_to_continue():
    with raises_zoo_error("would now train on other tokens.*zoo train runs/pairs --data"):
        zoo.train("models/templated", "pairs.jsonl", "runs/pairs", resume=True, **TRAINING_OPTIONS)
    assert_stored_logits(zoo.load("runs/pairs"), "runs/pairs")
    assert zoo.train("runs/pairs", "pairs.jsonl", "continued", steps=1).steps == 1
