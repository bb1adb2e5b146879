from pathlib import Path

import zoo
from support.format1 import TRAINING_OPTIONS, read_expected


def run_study(seeds):
    vary = {"head": ["tied", "linear"]}
    return zoo.ablate("fixture", vary, "text.txt", "study", seeds=seeds, jobs=1, **TRAINING_OPTIONS)


def test_finished_study_is_reported_without_training():
    assert run_study(seeds=2) == read_expected("study")
    assert len(list(Path("study/runs").iterdir())) == 4


def test_added_seed_reuses_the_stored_runs():
    for actual, expected in zip(run_study(seeds=3), read_expected("study"), strict=True):
        assert actual["folders"][:2] == expected["folders"]
        assert actual["values"][:2] == expected["values"]
    assert len(list(Path("study/runs").iterdir())) == 6
