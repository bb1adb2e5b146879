"""What all commands have in common, and the commands that only print information."""

import json
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, build_tiny_model, run_cli, run_python


@pytest.fixture
def save_model():
    build_tiny_model().save("saved")


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["plugins", "--help"]])
def test_help_and_list_do_not_import_torch(arguments):
    result = run_python("-X", "importtime", "-m", "zoo", *arguments)
    assert result.returncode == 0
    assert result.stdout
    assert " torch" not in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate gtp2 a", 'Did you mean "gpt2"'),
        ("generate gpt2-xl a --top-p 1.5", "top_p: must be less than or equal to 1"),
        ("generate gpt2-xl a --set norm=rms", 'Did you mean "rmsnorm"'),
        ("generate saved a --set n_heads", "KEY=VALUE"),
        ("generate saved a --set seed=1", "not a key of a variant"),
        ("generate saved a --device cuda:99", "device"),
        ("generate saved --prompts absent.txt", "absent.txt"),
        ("generate saved --prompts long.txt", "long.txt, line 2: the prompt has 99 tokens"),
        ("generate saved --prompts latin.txt", "UTF-8"),
        ("generate saved a --plugin absent.py", "absent.py"),
        ("chat saved", "no chat template"),
        ("list nrom", 'Did you mean "norm"'),
        ("list --registry absent.toml", "absent.toml"),
        ("export saved --format onnx --out x", "no exporter"),
        ("export saved --format hf --out long.txt", "already exists"),
        ("push absent me/x", "absent"),
        ("check absent", "no installed plugin"),
        ("ablate gpt-tiny --vary lr=1 --vary lr=2", "given twice"),
    ],
)
def test_invalid_input_prints_one_message_and_no_output(save_model, command, message):
    Path("long.txt").write_text("a\n" + "a" * 99)
    Path("latin.txt").write_bytes("é".encode("latin-1"))
    result = run_cli(*command.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_automatic_device_is_reported_on_stderr(save_model):
    assert "Device: " in run_cli("generate", "saved", "a").stderr
    assert "Device: " not in run_cli("generate", "saved", "a", "--device", "cpu").stderr


def test_training_process_exits_without_leak_warnings(save_model):
    Path("sums.txt").write_text(ARITHMETIC_CORPUS)
    result = run_python("-m", "zoo", "train", "saved", "--data", "sums.txt", "--steps", 1, "--out", "run")
    assert result.returncode == 0
    assert "leaked" not in result.stderr


def test_show_prints_counts_origins_and_tensors():
    summary = json.loads(run_cli("show", "gpt2", "--set", "qkv_bias=false", "--tensors", "--json").stdout)
    assert summary["parameters"] == sum(summary["parts"].values()) == 124_412_160
    assert summary["origins"]["qkv_bias"] == "override"
    assert summary["tensors"]["embedding.weight"] == [50257, 768]


def test_show_diff_lists_only_the_differences():
    rows = [line.split() for line in run_cli("show", "--diff", "gpt2", "pythia-70m").stdout.splitlines()]
    assert ["block", "pre_ln", "parallel"] in rows
    assert not any(row[:1] == ["norm"] for row in rows)


@pytest.mark.parametrize("kind", zoo.Registry().kinds)
def test_every_kind_can_be_listed(kind):
    assert run_cli("list", kind).exit_code == 0
    rows = json.loads(run_cli("list", kind, "--json").stdout)[kind]
    assert [row["name"] for row in rows] == zoo.Registry().list_names(kind)
