"""Plugins add parts, kinds, variants and commands, and a broken one affects only what needs it."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import zoo
from support import DESIGN_PLUGIN, build_tiny_model, import_example, raises_zoo_error, run_cli

HOOK_HEADER = "import zoo\n@zoo.hookimpl\ndef zoo_register(registry):\n    "
RMS_NORM = '"zoo_plugins.layers.norms:RMSNorm"'


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that puts a one-file package on the path, with the metadata that pip would write."""
    module_names = []

    def install_package(name, source):
        module_names.append(name)
        metadata_directory = tmp_path / "site" / f"{name}-1.2.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
        (metadata_directory / "entry_points.txt").write_text(f"[zoo]\n{name} = {name}\n")
        (metadata_directory.parent / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(metadata_directory.parent)

    yield install_package
    for name in module_names:
        sys.modules.pop(name, None)


@pytest.fixture
def install_broken_plugins(install_plugin):
    install_plugin("raising", "raise RuntimeError('import failed')")
    install_plugin("deferred", HOOK_HEADER + 'registry.add("norm", "late", "no_such_module:Norm")')
    install_plugin("future", "ZOO_API = 99\n" + HOOK_HEADER + "pass")
    for name in ("one", "two"):
        install_plugin(name, HOOK_HEADER + f'registry.add("norm", "same", {RMS_NORM})')


def test_saved_model_names_the_plugin_that_it_needs(install_plugin):
    install_plugin("extra", DESIGN_PLUGIN.read_text())
    build_tiny_model(norm="dyt", block="scaled", attention="gated").save("saved")
    assert run_cli("generate", "saved", "a").exit_code == 0
    assert "extra (1.2)" in run_cli("generate", "saved", "a", "--disable-plugin", "extra").stderr


@pytest.mark.parametrize("command", ["--help", "list norm", "schema", "generate gpt-tiny a"])
def test_broken_plugins_do_not_affect_other_commands(install_broken_plugins, command):
    assert run_cli(*command.split()).exit_code == 0


@pytest.mark.parametrize(
    ("norm", "message"),
    [("same", "claimed by one and two"), ("late", "from deferred failed.*no_such_module"), ("x", "import failed")],
)
def test_part_of_a_broken_plugin_reports_the_cause(install_broken_plugins, norm, message):
    with raises_zoo_error(message):
        build_tiny_model(norm=norm)


def test_disabling_a_plugin_resolves_a_name_conflict(install_broken_plugins):
    model = build_tiny_model(norm="same", registry=zoo.Registry(disable=["one"]))
    assert model.variant["norm"].plugin == "two"


def test_plugins_command_lists_versions_parts_and_errors(install_broken_plugins):
    plugins = {row["name"]: row for row in json.loads(run_cli("plugins", "--json").stdout)["plugins"]}
    assert (plugins["one"]["version"], plugins["one"]["parts"]) == ("1.2", {"norm": ["same"]})
    assert "built for plugin API 99" in plugins["future"]["errors"][0]
    assert {name for name, row in plugins.items() if row["errors"]} == {"raising", "deferred", "future", "one", "two"}


def test_third_party_part_hides_a_builtin_one(install_plugin, caplog):
    install_plugin("extra", HOOK_HEADER + f'registry.add("norm", "rmsnorm_offset", {RMS_NORM})')
    build_tiny_model(norm="rmsnorm_offset").save("saved")
    assert zoo.load("saved").variant["norm"].plugin == "extra"
    assert "hides the built-in one" in caplog.text


def test_two_registries_are_independent():
    assert "dyt" in zoo.Registry(plugins=[DESIGN_PLUGIN]).list_names("norm")
    assert "dyt" not in zoo.Registry().list_names("norm")


def test_pickled_registry_keeps_what_the_program_added():
    Path("more.toml").write_text('variants.mine.extends = "gpt-tiny"')
    registry = zoo.Registry(plugins=[import_example("dynamic-tanh")], disable=["zoo-dynamic-tanh"])
    registry.add("norm", "added", "zoo_plugins.layers.norms:RMSNorm")
    registry.add_variants("more.toml")
    restored = pickle.loads(pickle.dumps(registry))
    assert restored.list_names("norm") == registry.list_names("norm")
    assert "mine" in restored.catalog


def test_plugin_adds_a_command():
    command = 'registry.add("command", "hello", __import__("click").Command("hello", callback=lambda: print("hi")))'
    Path("greeter.py").write_text(HOOK_HEADER + command)
    assert run_cli("--plugin", "greeter.py", "hello").stdout == "hi\n"
    assert "hello" in run_cli("--plugin", "greeter.py", "--help").stdout


def test_plugin_adds_a_kind_and_a_variant():
    plugins = [import_example("switch-experts")]
    model = zoo.load("switch-tiny", plugins=plugins)
    assert model.get_parts()["decoder.0.feedforward.0.router.0"].n_experts == 8
    model.save("saved")
    assert zoo.load("saved", plugins=plugins).generate("a") == model.generate("a")


def test_unknown_injected_parameter_gets_a_suggestion():
    class Misspelled(zoo.Norm):
        def __init__(self, embed_dim):
            super().__init__()

    with raises_zoo_error('asks for "embed_dim".*Did you mean "emb_dim"'):
        build_tiny_model(norm=Misspelled)


def test_undefined_annotation_is_allowed_only_on_injected_parameters():
    class Injected(torch.nn.Identity, zoo.Activation):
        def __init__(self, emb_dim: Width, *, scale: float = 1.0):  # noqa: F821
            super().__init__()

    class KeywordOnly(Injected):
        def __init__(self, *, scale: Width = 1.0):  # noqa: F821
            super().__init__(1)

    assert isinstance(build_tiny_model(activation=Injected).get_blocks()[0].feedforward.activation, Injected)
    with raises_zoo_error('"scale" is unreadable.*Width'):
        build_tiny_model(activation=KeywordOnly)
