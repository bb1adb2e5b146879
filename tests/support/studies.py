"""Quick ablation studies."""

from pathlib import Path

import zoo
from support import ARITHMETIC_CORPUS, TINY


def run_study(vary, data=ARITHMETIC_CORPUS, out="study", **keywords):
    defaults = {"set": TINY, "steps": 4, "batch_size": 2, "jobs": 1}
    return zoo.ablate("gpt-tiny", vary, data, out, **defaults | keywords)


def list_finished_runs():
    """Return the modification time of each run's result, by the run's name."""
    return {path.parent.name: path.stat().st_mtime_ns for path in Path("study").glob("runs/*/result.json")}
