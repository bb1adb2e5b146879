"""Time and memory at ten times the usual size, and with many plugins: python benchmarks/scale.py [JOB ...]"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import SHAKESPEARE, print_row, run_python_process, run_selected_jobs, run_zoo_command

import zoo

PLUGIN_COUNT = 50


def run_code(code):
    Path("job.py").write_text(code)
    return run_python_process("job.py")


def benchmark_loading():
    torch_megabytes = run_code("import torch").peak_megabytes
    for name in ("gpt2", "gpt2-medium", "smollm2-135m-instruct"):
        result = run_code(f"import zoo; print(sum(t.nbytes for t in zoo.load('{name}').tensors().values()) / 2**20)")
        ratio = (result.peak_megabytes - torch_megabytes) / float(result.output)
        print_row(f"loading {name}", f"{ratio:.2f}× the weights, above torch")


def benchmark_prompts():
    zoo.build("gpt-tiny").save("tiny")
    for prompt_count in (1000, 10000):
        Path("prompts.txt").write_text("".join(f"prompt {index}\n" for index in range(prompt_count)))
        result = run_zoo_command("generate", "tiny", "--prompts", "prompts.txt", "--max-new-tokens", 8)
        completions = result.output["completions"]
        expected = zoo.load("tiny").generate(f"prompt {prompt_count - 1}", max_new_tokens=8)
        assert len(completions) == prompt_count
        assert completions[-1]["token_ids"] == expected.token_ids
        print_row(f"{prompt_count:,} prompts", f"{result.seconds:.0f} s", f"{result.peak_megabytes:.0f} MB")


def benchmark_data():
    one_megabyte = SHAKESPEARE.read_bytes()[: 10**6]
    for megabytes in (100, 1000):
        with Path("large.txt").open("wb") as file:
            file.writelines(one_megabyte for _ in range(megabytes))
        flags = ["--set", "n_layers=1", "--steps", 1, "--eval-tokens", 1, "--out", f"run-{megabytes}"]
        result = run_zoo_command("train", "gpt-tiny", "--data", "large.txt", *flags)
        print_row(f"preparing {megabytes:,} MB of text", f"{result.seconds:.0f} s", f"{result.peak_megabytes:.0f} MB")


def benchmark_plugins():
    """One plugin fails to import, and two register the same name."""
    directories = [zoo.new_plugin(f"plugin{index}").absolute() for index in range(PLUGIN_COUNT)]
    Path("plugin0/zoo_plugin0/__init__.py").write_text("raise RuntimeError('broken')")
    registration = Path("plugin1/zoo_plugin1/__init__.py")
    registration.write_text(registration.read_text().replace('"plugin1"', '"plugin2"'))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, *directories], check=True)

    seconds_by_path = {"": [], "site": []}
    for _ in range(5):
        for python_path, seconds in seconds_by_path.items():
            os.environ["PYTHONPATH"] = python_path
            seconds.append(run_zoo_command("generate", "gpt2", "Once", "--max-new-tokens", 1).seconds)
    assert len(run_zoo_command("plugins").output["plugins"]) > PLUGIN_COUNT
    medians = [f"{statistics.median(seconds):.2f} s" for seconds in seconds_by_path.values()]
    print_row(f"a cold start with no plugin, and with {PLUGIN_COUNT}", *medians)


with tempfile.TemporaryDirectory() as scratch_directory:
    os.chdir(scratch_directory)
    os.environ["ZOO_CACHE"] = scratch_directory
    run_selected_jobs(
        {
            "loading": benchmark_loading,
            "prompts": benchmark_prompts,
            "data": benchmark_data,
            "plugins": benchmark_plugins,
        }
    )
