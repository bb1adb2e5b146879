"""The output and the exit code of `zoo check`."""

import json
from pathlib import Path

import zoo
from support import run_cli

PLUGIN_SOURCE = """
import torch, zoo

class Scaled(zoo.Activation):
    def __init__(self):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {expression}

@zoo.hookimpl
def zoo_register(registry):
    registry.add("activation", "scaled_test", {target})
"""


def write_plugin(expression="self.alpha * x", target="Scaled"):
    Path("plugin.py").write_text(PLUGIN_SOURCE.format(expression=expression, target=target))
    return "plugin.py"


def test_correct_plugin_exits_with_zero_and_runs_the_listed_checks():
    result = run_cli("check", "--plugin", write_plugin())
    assert result.exit_code == 0
    for name in zoo.testing.list_check_names("activation", zoo.Activation):
        assert f'ok    activation "scaled_test": {name}\n' in result.stdout


def test_two_independent_faults_print_two_failures():
    result = run_cli("check", write_plugin("x - x.mean(1, keepdim=True)"), "--json")
    report = json.loads(result.stdout)
    failed_checks = [row["check"] for row in report["results"] if row["failure"]]
    assert result.exit_code == 1
    assert failed_checks == ["treats positions independently", "gives every parameter a gradient"]
    assert report["skipped"] > 0
    assert report["passed"] + report["failed"] + report["skipped"] == len(report["results"])


def test_import_error_prints_one_failure():
    result = run_cli("check", write_plugin(target='"no_such_module:Scaled"'))
    assert result.exit_code == 1
    assert result.stdout.count("FAIL") == 1
    assert "no_such_module" in result.stdout
