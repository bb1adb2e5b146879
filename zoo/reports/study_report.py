"""The report of an ablation study."""

from pathlib import Path

from zoo.reports.curves import Series
from zoo.reports.pages import write_page
from zoo.reports.tables import Row
from zoo.reports.training_page import render_training_page

UNITS = {"loss": "nats per token", "bits_per_byte": "bits per byte"}


def write_study_report(rows: list[Row], series: list[Series], metric: str, setup: dict[str, str], path: Path) -> None:
    """Write the page. The first row is the baseline, and `metric` is the key of the compared value."""
    table_rows = []
    for row, entry in zip(rows, series, strict=True):
        # The name and the verdict come first, so that a narrow screen shows both.
        leading_cells = {"arm": row["arm"], "verdict": row["verdict"], metric: row[metric]}
        leading_cells["at_step"] = None if row[metric] is None else _format_best_steps(entry)
        table_rows.append(leading_cells | {key: row[key] for key in ("difference", "margin", "sd")} | row)
    note = (
        f"The table has the held-out loss of each run's best checkpoint in {UNITS[metric]}, as a mean over the seeds; "
        "lower is better. A difference is taken from the baseline seed by seed, with its 95% confidence interval. "
        "A line is the mean over the seeds, and its band runs from the lowest seed to the highest."
    )
    html = render_training_page(describe_finding(rows, metric), setup, table_rows, note, series, UNITS[metric])
    write_page(html, path, overwrite=True)


def describe_finding(rows: list[Row], metric: str) -> str:
    """Return the study's result in one sentence, claiming only differences that are clear."""
    baseline, *arms = rows
    finished_rows = [row for row in rows if row[metric] is not None]
    if not finished_rows:
        return "Every arm diverged."
    lowest = min(finished_rows, key=lambda row: row[metric])
    lowest_text = f"{lowest['arm']} has the lowest loss, {lowest[metric]:.3f} {UNITS[metric]}"
    if baseline[metric] is None:
        return f"The baseline, {baseline['arm']}, diverged, and {lowest_text}."
    if not arms:
        return f"The only arm, {baseline['arm']}, reaches {baseline[metric]:.3f} {UNITS[metric]}."

    better_rows = [row for row in arms if row["verdict"] == "better"]
    worse_rows = [row for row in arms if row["verdict"] == "worse"]
    if better_rows:
        finding = _describe_difference(min(better_rows, key=lambda row: row[metric]), baseline, metric)
        if len(better_rows) > 1:
            finding += f", the most of the {len(better_rows)} arms that beat it"
    elif len(worse_rows) == 1:
        finding = _describe_difference(worse_rows[0], baseline, metric)
    elif worse_rows:
        finding = f"No arm clearly beats the baseline, {baseline['arm']}, and {len(worse_rows)} are clearly worse"
    elif len(baseline["values"]) == 1:
        finding = f"{lowest_text}, but one seed cannot show that the difference is real"
    else:
        finding = f"No arm that finished differs clearly from the baseline, {baseline['arm']}"
    if diverged_count := len(rows) - len(finished_rows):
        finding += f"; {diverged_count} of {len(rows)} arms diverged"
    return f"{finding}."


def _describe_difference(row: Row, baseline: Row, metric: str) -> str:
    size = f"{abs(row['difference']):.3f} ± {row['margin']:.3f} {UNITS[metric]}"
    return f"{row['arm']} is {row['verdict']} than the baseline, {baseline['arm']}, by {size}"


def _format_best_steps(series: Series) -> str:
    steps = sorted({int(best[0]) for run in series.runs if (best := run.find_best_validation())})
    return f"{steps[0]}–{steps[-1]}" if len(steps) > 1 else "".join(map(str, steps))
