"""A study reuses exactly the runs that still apply, and never replaces other files."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ARITHMETIC_CORPUS, TINY, raises_zoo_error, run_cli, run_python
from support.studies import list_finished_runs, run_study

PLUGIN = """
import zoo

class Scaled(zoo.Activation):
    def forward(self, x):
        return x.relu() * SCALE

@zoo.hookimpl
def zoo_register(registry):
    registry.add("activation", "scaled", Scaled)
"""
SCRIPT = f"""
import zoo

class Doubled(zoo.Activation):
    def forward(self, x):
        return 2 * x.relu()

print("script ran")
registry = zoo.Registry()
registry.add("activation", "doubled", Doubled)
vary = {{"activation": ["doubled", Doubled]}}
rows = zoo.ablate("gpt-tiny", vary, "sums.txt", "study", set={TINY}, steps=2, seeds=1, jobs=2, registry=registry)
print(rows[0]["loss"] == rows[1]["loss"])
"""


def test_added_arms_and_seeds_reuse_finished_runs():
    run_study({"norm": ["layernorm"]}, seeds=1, lr_sweep=[1e-6, 0.01])
    earlier_runs = list_finished_runs()
    run_study({"norm": ["layernorm", "rmsnorm"]}, seeds=2, lr_sweep=[1e-6, 0.01])
    assert len(list_finished_runs()) == 8
    assert earlier_runs.items() < list_finished_runs().items()


@pytest.mark.parametrize("change", [{"steps": 5}, {"weight_decay": 0.5}, {"data": ARITHMETIC_CORPUS.upper()}])
def test_changed_setting_gets_a_new_run(change):
    run_study({"norm": ["layernorm"]}, seeds=1)
    run_study({"norm": ["layernorm"]}, seeds=1, **change)
    assert len(list_finished_runs()) == 2


def test_edited_plugin_reruns_only_its_arm():
    results = []
    for scale in ("1", "30"):
        Path("plugin.py").write_text(PLUGIN.replace("SCALE", scale))
        results.append(run_study({"activation": ["gelu", "scaled"]}, seeds=1, plugins=["plugin.py"]))
    assert results[0][0]["folders"] == results[1][0]["folders"]
    assert results[0][1]["loss"] != results[1][1]["loss"]


@pytest.mark.parametrize("content", ['{"participants": 12}', '{"format": 1}', "[1]", "not JSON"])
def test_unrelated_study_json_is_not_replaced(content):
    Path("study").mkdir()
    Path("study/study.json").write_text(content)
    with raises_zoo_error("is not a study"):
        run_study({"norm": ["layernorm"]})
    assert [path.read_text() for path in Path("study").iterdir()] == [content]


def test_output_inside_the_data_directory_is_rejected():
    Path("notes").mkdir()
    Path("notes/sums.txt").write_text(ARITHMETIC_CORPUS)
    with raises_zoo_error("notes"):
        run_study({"norm": ["layernorm"]}, data="notes", out="notes/study")


def test_workers_use_the_parts_of_a_script_without_rerunning_it():
    Path("sums.txt").write_text(ARITHMETIC_CORPUS)
    Path("script.py").write_text(SCRIPT)
    result = run_python("script.py")
    assert result.stdout.splitlines() == ["script ran", "True"], result.stderr
    assert "leaked" not in result.stderr


def test_killed_parallel_study_resumes():
    Path("project").mkdir()
    Path("project/sums.txt").write_text(ARITHMETIC_CORPUS)
    sizes = "\n".join(f"{key} = {json.dumps(value)}" for key, value in TINY.items())
    study = f'model = "gpt-tiny"\ndata = "sums.txt"\nvary.norm.eps = [1e-5, 0.1]\n[set]\n{sizes}'
    Path("project/study.toml").write_text(study)
    arguments = ["ablate", "project/study.toml", "--steps", "40", "--batch-size", "2", "--json", "--out"]

    with subprocess.Popen([sys.executable, "-m", "zoo", *arguments, "study", "--jobs", "2"]) as process:
        while not list_finished_runs() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    time.sleep(1)  # The workers notice within a tenth of that.
    earlier_runs = list_finished_runs()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(earlier_runs) < 6

    planned_arms = json.loads(run_cli(*arguments, "study", "--dry-run").stdout)["arms"]
    assert sum(arm["runs"] for arm in planned_arms) == 6 - len(earlier_runs)
    resumed_arms = json.loads(run_cli(*arguments, "study", "--jobs", 1).stdout)["arms"]
    expected_arms = json.loads(run_cli(*arguments, "uninterrupted", "--jobs", 1).stdout)["arms"]
    assert resumed_arms[1]["values"] == pytest.approx(expected_arms[1]["values"], abs=1e-3)
    assert earlier_runs.items() < list_finished_runs().items()
