"""Models, assertions and process runners that the tests share."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import zoo
from zoo.cli import main

ROOT = Path(__file__).parents[2]
DESIGN_PLUGIN = Path(__file__).with_name("three_parts.py")
TINY = {"vocab_size": 256, "context_length": 64, "emb_dim": 32, "n_heads": 4, "n_layers": 2, "tokenizer": "bytes"}
SEQ2SEQ = {"encoder": {}, "decoder": {"block": "pre_ln_cross"}}
HELLO = [15496, 11, 616, 1438, 318]  # "Hello, my name is" for GPT-2.
ARITHMETIC_CORPUS = "".join(f"{a} and {b} make {a + b}.\n" for a in range(30) for b in range(30))


def build_tiny_model(**overrides):
    """Return a model whose weights are large enough for every part to affect the logits."""
    model = zoo.build(**TINY | overrides)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model


def compute_logits(model, ids=HELLO, **keywords):
    with torch.no_grad():
        return model(torch.tensor([ids]), **keywords)


def get_losses(training_result):
    return [line["loss"] for line in training_result.history if "loss" in line]


def assert_close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_same_weights(actual, expected, atol=0.0):
    """Each argument is a model or its directory."""
    models = [source if isinstance(source, zoo.Model) else zoo.load(source) for source in (actual, expected)]
    assert_close(models[0].tensors(), models[1].tensors(), atol)


def raises_zoo_error(pattern):
    return pytest.raises(zoo.ZooError, match=pattern)


def import_example(name, submodule=""):
    """Import an example package, whether it is installed or not. `submodule` starts with a dot."""
    sys.path.append(str(ROOT / "examples" / name))
    return importlib.import_module(f"zoo_{name.replace('-', '_')}{submodule}")


def run_cli(*arguments, input=None):
    """Run the `zoo` command in this process. An unhandled exception fails the test."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], input=input, catch_exceptions=False)


def run_python(*arguments, env=(), **run_options):
    """Run Python in a new process, with `env` added to the environment."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | dict(env), **run_options)


def skip_outside_ci(reason):
    """Skip a test whose prerequisite is missing. In CI, every prerequisite must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_hub():
    if error_message := _get_hub_error():
        skip_outside_ci(error_message)


def get_shared_path(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        skip_outside_ci(f"there is no {path}")
    return path


@functools.cache
def _get_hub_error():
    try:
        zoo.Files.open_location("openai-community/gpt2").fetch_file("config.json")
    except zoo.ZooError as error:
        return str(error)
    return None
