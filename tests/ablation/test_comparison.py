"""A study compares its arms fairly."""

from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, DESIGN_PLUGIN, ROOT, build_tiny_model, raises_zoo_error
from support.studies import run_study
from zoo.training.run_directory import RunDirectory


def test_verdicts_separate_equal_worse_and_diverged_arms():
    vary = {"block": ["pre_ln", "scaled", "no_residual"], "lr": [0.01, 1e30]}
    rows = run_study(vary, one_at_a_time=True, plugins=[DESIGN_PLUGIN], steps=30)
    assert [row["verdict"] for row in rows] == ["baseline", "no clear difference", "worse", "diverged in 3 of 3 seeds"]
    assert rows[1]["values"] == rows[0]["values"], "arms share seeds, data order and initial weights"


def test_arms_of_a_long_one_at_a_time_study_are_labeled_by_their_change():
    vary = {"norm": ["layernorm", "rmsnorm"], "bias": [True, False], "lr": [0.1, 0.2], "head": ["tied", "linear"]}
    rows = run_study(vary, one_at_a_time=True, dry_run=True)
    assert [row["arm"] for row in rows] == ["first values", "norm=rmsnorm", "bias=false", "lr=0.2", "head=linear"]


def test_arms_share_a_token_budget():
    rows = run_study({"batch_size": [2, 4]}, seeds=1)
    final_lines = [RunDirectory(Path("study", row["folders"][0])).read_metrics()[-1] for row in rows]
    assert [(line["step"], line["tokens"]) for line in final_lines] == [(4, 512), (2, 512)]


def test_different_tokenizers_are_compared_in_bits_per_byte():
    rows = run_study({"tokenizer": ["bytes", {"type": "bpe", "size": 280}]}, seeds=1)
    assert all("bits_per_byte" in row and "loss" not in row for row in rows)
    assert rows[1]["verdict"] == "one seed cannot tell"


def test_sweep_selects_the_best_learning_rate():
    (row,) = run_study({"norm": ["layernorm"]}, seeds=1, lr_sweep=[1e-6, 0.01])
    assert row["lr"] == 0.01


def test_pretrained_swap_is_compared_with_the_unchanged_model():
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "base", steps=40, lr=0.01)
    vary = {"activation": ["relu2"]}
    original, swapped = zoo.ablate("base", vary, ARITHMETIC_CORPUS, "study", seeds=2, steps=10, lr=0.003, jobs=1)
    assert original["arm"] == "unchanged"
    assert swapped["at_once"] > max(original["at_once"], swapped["loss"])


def test_from_scratch_ignores_pretrained_weights():
    build_tiny_model().save("base")
    (row,) = zoo.ablate(
        "base", {"activation": ["relu2"]}, ARITHMETIC_CORPUS, "study", seeds=1, steps=1, from_scratch=True
    )
    assert "at_once" not in row


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"norm": ["layernorm", "rms"]}, 'norm=rms: .*Did you mean "rmsnorm"'),
        ({"lr": [0.1, -1]}, "lr=-1"),
        ({}, "something to vary"),
        ({"norm": "a"}, "list"),
        ({"training.seed": [1, 2]}, "seeds"),
    ],
)
def test_invalid_arm_is_rejected_before_any_trains(vary, message):
    with raises_zoo_error(message):
        run_study(vary)
    assert not Path("study").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/studies/*.toml")), ids=lambda path: path.stem)
def test_example_study_is_valid(path):
    assert len(zoo.ablate(path, data=ARITHMETIC_CORPUS, dry_run=True, seeds=1, batch_size=2)) > 1
