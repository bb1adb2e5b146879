"""`zoo new-plugin` generates packages that pass their own checks."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest

import zoo
from support import raises_zoo_error, run_cli
from zoo.registry.kinds import CORE_KINDS


@pytest.mark.parametrize("kind", [kind.name for kind in CORE_KINDS])
def test_template_passes_its_checks(kind, monkeypatch):
    name = f"my-{kind}"
    assert run_cli("new-plugin", name, "--kind", kind).exit_code == 0
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    module_name = project["entry-points"]["zoo"][name]
    # The part must also keep the graph capture promise that the template offers.
    part_path = Path(name, module_name, "part.py")
    part_path.write_text(re.sub(r"# (supports_graph_capture = True)", r"\1", part_path.read_text()))
    monkeypatch.syspath_prepend(name)

    registry = zoo.Registry(plugins=[importlib.import_module(module_name)])
    results = list(zoo.testing.run_checks(zoo.testing.checks(registry=registry)))
    assert [(str(result.check), result.failure) for result in results if result.failure or result.skip_reason] == []
    assert results[-1].check.part == f'{kind} "{name}"'


def test_name_that_is_a_python_keyword_gives_valid_code():
    directory = zoo.new_plugin("true", "norm")
    assert "class TruePart(zoo.Norm)" in (directory / "zoo_true" / "part.py").read_text()


@pytest.mark.parametrize(
    ("name", "kind", "expected_message"),
    [
        ("../up", "norm", "cannot name"),
        ("plugins", "norm", "would replace"),
        ("gpt_zoo", "norm", "would replace"),
        ("relu", "activation", "already"),
        ("a", "nrom", "norm"),
    ],
)
def test_invalid_name_or_kind_writes_nothing(name, kind, expected_message, tmp_path):
    with raises_zoo_error(expected_message):
        zoo.new_plugin(name, kind)
    assert not list(tmp_path.iterdir())


def test_existing_package_is_not_overwritten():
    part_path = zoo.new_plugin("mine") / "zoo_mine" / "part.py"
    part_path.write_text("edited")
    assert run_cli("new-plugin", "mine").exit_code == 1
    assert part_path.read_text() == "edited"
