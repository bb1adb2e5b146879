"""`zoo prune`, `zoo distill` and `zoo quantize` in a chain."""

import json
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, build_tiny_model, raises_zoo_error, run_cli


@pytest.fixture(autouse=True)
def save_original():
    build_tiny_model(n_layers=4).save("original")
    Path("sums.txt").write_text(ARITHMETIC_CORPUS)


def run_on_data(command):
    return json.loads(run_cli(*command.split(), "--data", "sums.txt", "--json").stdout)


def test_every_step_is_measured_on_the_same_split():
    pruned = run_on_data("prune original --method layers --amount 0.5 --out pruned")
    distilled = run_on_data("distill pruned --teacher original --steps 20 --lr 0.01 --out distilled")
    quantized = run_on_data("quantize distilled --out quantized")
    assert pruned["before"]["perplexity"] == distilled["before"]["perplexity"]
    assert distilled["after"]["kl"] < pruned["after"]["kl"]
    assert distilled["after"]["perplexity"] == pytest.approx(quantized["before"]["perplexity"], rel=1e-5)


def test_input_model_is_never_replaced():
    weights = Path("original/model.safetensors").read_bytes()
    assert "already exists" in run_cli("prune", "original", "--out", "original").stderr
    assert Path("original/model.safetensors").read_bytes() == weights


def test_without_data_the_original_generates_the_text():
    result = run_cli("quantize", "original", "--out", "quantized")
    assert "text that the original generated" in result.stdout


def test_models_with_different_tokenizers_cannot_be_compared():
    with raises_zoo_error("different tokenizers"):
        zoo.compare(build_tiny_model(), build_tiny_model(tokenizer="ids"), ARITHMETIC_CORPUS)
