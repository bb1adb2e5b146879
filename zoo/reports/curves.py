"""Turns the metrics of training runs into the charts of a report."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

type Points = list[tuple[float, float]]

MAX_TRAINING_POINTS = 50
MIN_GRADIENT_NORM = 1e-30  # A logarithmic axis cannot show zero.


@dataclass(frozen=True)
class RunCurves:
    """The measurements of one run."""

    history: list[dict[str, Any]]  # The lines of metrics.jsonl.
    unit_factor: float = 1.0  # Converts nats per token to the report's unit.
    loss_by_context_length: Sequence[Sequence[float]] = ()
    diverged: bool = False

    def get_validation_losses(self, x_key: str = "step") -> Points:
        lines = [line for line in self.history if line.get("val_loss") is not None]
        return [(line[x_key], line["val_loss"] * self.unit_factor) for line in lines]

    def find_best_validation(self) -> tuple[float, float] | None:
        """Return the step and the value of the lowest validation loss, if there was a validation."""
        return min(self.get_validation_losses(), key=lambda point: point[1], default=None)

    def smooth_training_losses(self) -> Points:
        lines = [line for line in self.history if line.get("loss") is not None]
        window_size = max(len(lines) // MAX_TRAINING_POINTS, 1)
        windows = [lines[start : start + window_size] for start in range(0, len(lines), window_size)]
        return [(window[-1]["step"], fmean(line["loss"] for line in window) * self.unit_factor) for window in windows]

    def get_context_losses(self) -> Points:
        return [(length, loss * self.unit_factor) for length, loss in self.loss_by_context_length]

    def get_final_gradient_norms(self) -> Points:
        norms = self.find_last_value("gradient_norms") or {}
        return [(layer, max(norm, MIN_GRADIENT_NORM)) for layer, norm in enumerate(norms.values())]

    def find_last_value(self, key: str) -> Any:
        return next((line[key] for line in reversed(self.history) if key in line), None)


@dataclass(frozen=True)
class Series:
    """An arm of a study with a run for each seed, or a single run."""

    name: str
    runs: list[RunCurves]
    toml: str


def create_charts(series: list[Series], unit: str) -> list[dict[str, Any]]:
    """Return the data of each chart that has any, as `assets/training.js` reads it."""

    def average_runs(get_points: Callable[[RunCurves], Points]) -> list[dict[str, Any]]:
        return [_summarize_points([get_points(run) for run in entry.runs]) for entry in series]

    charts = [
        _create_chart("Validation loss", "step", unit, average_runs(RunCurves.get_validation_losses)),
        _create_chart("Training loss", "step", unit, average_runs(RunCurves.smooth_training_losses)),
        _create_chart("Validation loss against time", "seconds", unit, [_summarize_by_time(entry) for entry in series]),
        _create_chart(
            "Loss against context length", "tokens of context", unit, average_runs(RunCurves.get_context_losses), "x"
        ),
        _create_chart(
            "Final gradient norm by layer", "layer", "norm", average_runs(RunCurves.get_final_gradient_norms), "y"
        ),
    ]
    for chart in charts:
        if chart["logAxis"] != "y":
            chart["yRange"] = _compute_loss_range(series, chart["lines"])
    return [chart for chart in charts if any(line["x"] for line in chart["lines"])]


def _create_chart(
    title: str, x_label: str, y_label: str, lines: list[dict[str, Any]], log_axis: str | None = None
) -> dict[str, Any]:
    return {"title": title, "xLabel": x_label, "yLabel": y_label, "lines": lines, "logAxis": log_axis}


def _summarize_points(points_by_seed: list[Points]) -> dict[str, list[float]]:
    """Return the mean, minimum and maximum over the seeds at each x."""
    values_by_x = defaultdict[float, list[float]](list)
    for points in points_by_seed:
        for x, y in points:
            if math.isfinite(y):
                values_by_x[x].append(y)
    x_values = sorted(values_by_x)
    return {
        "x": x_values,
        "mean": [fmean(values_by_x[x]) for x in x_values],
        "min": [min(values_by_x[x]) for x in x_values],
        "max": [max(values_by_x[x]) for x in x_values],
    }


def _summarize_by_time(series: Series) -> dict[str, list[float]]:
    """The seeds validate at the same steps but at different times, so the times are averaged too."""
    points = []
    for validations in zip(*(run.get_validation_losses("seconds") for run in series.runs), strict=False):
        mean_seconds = fmean(seconds for seconds, _ in validations)
        points += [(mean_seconds, loss) for _, loss in validations]
    return _summarize_points([points])


def _compute_loss_range(series: list[Series], lines: list[dict[str, Any]]) -> list[float] | None:
    """Return an axis range that ignores diverged arms, whose losses would flatten every other curve."""
    minimums = [value for line in lines for value in line["min"]]
    stable_maximums = [
        value
        for entry, line in zip(series, lines, strict=True)
        if not any(run.diverged for run in entry.runs)
        for value in line["max"]
    ]
    if not stable_maximums:
        return None
    lowest = min(minimums)
    highest = min(max(stable_maximums), 10 * max(lowest, 1))  # A loss can also explode and stay finite.
    padding = 0.05 * (highest - lowest) or 0.05
    return [lowest - padding, highest + padding]
