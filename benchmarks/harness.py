"""Timing and reporting functions that the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

DATA_DIRECTORY = Path(os.environ.get("ZOO_DATA", Path(__file__).parents[2] / "shared" / "data"))
SHAKESPEARE = DATA_DIRECTORY / "tinyshakespeare.txt"
WIKITEXT = DATA_DIRECTORY / "wikitext2-test.txt"

# Runs a script, and prints the process's status, which has its peak memory, at exit.
STATUS_WRAPPER = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read()))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class ProcessResult(NamedTuple):
    output: object
    seconds: float
    peak_megabytes: float


def measure_interleaved(contenders, rounds=3, warm_up=1):
    """Return each contender's median tokens per second. They take turns, so that noise affects all of them.

    A contender is a function that takes the round's index and returns (token count, seconds).
    """
    speeds = {name: [] for name in contenders}
    for round_index in range(warm_up + rounds):
        for name, run_round in contenders.items():
            token_count, seconds = run_round(round_index)
            speeds[name].append(token_count / seconds)
    print_note("warm-up:", {name: round(values[0], 1) for name, values in speeds.items()})
    return {name: statistics.median(values[warm_up:]) for name, values in speeds.items()}


def time_job(token_count, job):
    """Call `job`, and return (`token_count`, seconds)."""
    start_time = time.perf_counter()
    job()
    return token_count, time.perf_counter() - start_time


def run_python_process(*arguments):
    """Run a Python script in a new process, and measure it."""
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", STATUS_WRAPPER, *map(str, arguments)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start_time
    if result.returncode:
        sys.exit(result.stderr)
    output, _, status = result.stdout.rpartition("Name:\t")
    peak_kilobytes = int(status.partition("VmHWM:")[2].split()[0])
    return ProcessResult(output, seconds, peak_kilobytes / 1024)


def run_zoo_command(*arguments):
    """Run the `zoo` command in a new process, and measure it. The result's `output` is the parsed JSON."""
    result = run_python_process(Path(sys.executable).with_name("zoo"), *arguments, "--json")
    return result._replace(output=json.loads(result.output))


def run_selected_jobs(jobs):
    """Call the `jobs` that the command line names, or all of them."""
    selected_names = [argument for argument in sys.argv[1:] if argument in jobs]
    for name in selected_names or jobs:
        jobs[name]()


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_ratio(job, speed, peer_name, peer_speed, target):
    """Print a row of docs/performance.md. A ratio that misses its target is bold."""
    ratio = speed / peer_speed
    ratio_text = f"{ratio:.2f}×" if ratio >= target else f"**{ratio:.2f}×**"
    print_row(job, f"{speed:,.0f}", f"{peer_speed:,.0f}, {peer_name}", ratio_text, f"{target}×")


def print_note(*values):
    print(*values, file=sys.stderr, flush=True)
