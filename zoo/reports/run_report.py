"""`zoo.report`: a page that compares training runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomlkit

from zoo.errors import ZooError
from zoo.reports.curves import RunCurves, Series
from zoo.reports.pages import write_page
from zoo.reports.tables import Row
from zoo.reports.training_page import render_training_page
from zoo.training.run_directory import RunDirectory

UNIT = "nats per token"


def report(runs: Iterable[str | Path], out: str | Path = "report.html", *, overwrite: bool = False) -> Path:
    """Write an HTML page with the loss curves, samples and settings of runs, and return its path.

    Args:
        runs: Output directories of `zoo.train` or `zoo.distill`.
        out: The file to write.
        overwrite: Whether to replace `out` if it exists.

    Raises:
        ZooError: A directory is not a run, or `out` exists.
    """
    records = []
    series = []
    for path in [runs] if isinstance(runs, str | Path) else runs:
        directory = RunDirectory(path)
        history = directory.read_metrics()
        record = directory.read_record(resume=True) if history else None
        if not record:
            raise ZooError(f"{path} is not a run: it has no metrics.jsonl with a step in it.")
        records.append(record)
        series.append(Series(str(path), [RunCurves(history)], _format_toml(record)))
    if not series:
        raise ZooError("runs: a report needs at least one run.")

    rows = [_summarize_run(entry) for entry in series]
    note = f"The loss is the lowest on held-out data, in {UNIT}; lower is better."
    html = render_training_page(_describe_finding(rows, records), _describe_setup(records), rows, note, series, UNIT)
    return write_page(html, out, overwrite)


def _format_toml(record: dict[str, Any]) -> str:
    options = {key: value for key, value in record["options"].items() if value is not None}
    return tomlkit.dumps({"variants": {"run": record["variant"] | {"training": options}}})


def _summarize_run(series: Series) -> Row:
    (run,) = series.runs
    best_step, best_loss = run.find_best_validation() or (None, None)
    return {
        "run": series.name,
        "best_loss": best_loss,
        "at_step": None if best_step is None else f"{best_step:,}",
        "steps": run.history[-1]["step"],
        "seconds": run.history[-1]["seconds"],
    }


def _describe_finding(rows: list[Row], records: list[dict[str, Any]]) -> str:
    validated_rows = [row for row in rows if row["best_loss"] is not None]
    if not validated_rows:
        return "No run has a validation loss yet."
    if any(record["data"] != records[0]["data"] for record in records):
        return "These runs have different data, so their losses are not comparable."
    if len({_identify_tokenizer(record) for record in records}) > 1:
        return "These runs have different tokenizers, so their losses per token are not comparable."
    best = min(validated_rows, key=lambda row: row["best_loss"])
    claim = "has the lowest validation loss" if len(rows) > 1 else "reached its lowest validation loss"
    return f"{best['run']} {claim}, {best['best_loss']:.3f} {UNIT}, at step {best['at_step']}."


def _identify_tokenizer(record: dict[str, Any]) -> str:
    return repr((record["variant"]["tokenizer"], record["variant"]["vocab_size"]))


def _describe_setup(records: list[dict[str, Any]]) -> dict[str, str]:
    all_options = [record["options"] for record in records]
    values = {
        "Model": [record["name"] for record in records],
        "Data": [record["data_from"][0] for record in records],
        "Seeds": [str(options["seed"]) for options in all_options],
        "Budget": [
            f"{options['steps']:,} steps of {options['batch_size']} × {options['block_size']} tokens"
            for options in all_options
        ],
    }
    return {label: "; ".join(dict.fromkeys(texts)) for label, texts in values.items()}
