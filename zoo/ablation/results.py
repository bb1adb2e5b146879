"""Compares the finished runs of a study, and writes its tables and its report."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from zoo.ablation.planning import ArmPlan
from zoo.ablation.runs import Run
from zoo.ablation.statistics import compute_paired_difference
from zoo.ablation.study import Study
from zoo.reports.curves import RunCurves, Series
from zoo.reports.study_report import write_study_report
from zoo.reports.tables import Row, write_tables
from zoo.training.run_directory import RunDirectory


@dataclass(frozen=True)
class ArmResult:
    """An arm's runs at its best learning rate, one for each seed."""

    plan: ArmPlan
    runs: list[Run]
    results: list[dict[str, Any]]
    histories: list[list[dict[str, Any]]]


def write_results(study: Study, plans: list[ArmPlan], output_directory: Path) -> list[Row]:
    """Write the tables and the report, and return a row for each arm."""
    has_one_tokenizer = len({plan.tokenizer_fingerprint for plan in plans}) == 1
    metric = "loss" if has_one_tokenizer else "bits_per_byte"
    arms = [_select_best_learning_rate(plan, metric) for plan in plans]

    rows: list[Row] = []
    for arm in arms:
        row = _summarize_arm(arm, metric, is_swept=bool(study.lr_sweep))
        values = [result[metric] for result in arm.results if metric in result]
        row |= _compare_with_baseline(values, len(arm.results), metric, baseline=rows[0] if rows else None)
        row["values"] = values
        row["folders"] = [str(run.directory.relative_to(output_directory)) for run in arm.runs]
        rows.append(row)

    write_tables(rows, output_directory)
    series = [_create_series(arm, metric) for arm in arms]
    write_study_report(rows, series, metric, _describe_setup(study, plans), output_directory / "report.html")
    return rows


def _select_best_learning_rate(plan: ArmPlan, metric: str) -> ArmResult:
    runs = min(
        plan.runs_by_learning_rate, key=lambda runs: fmean(run.read_result().get(metric, math.inf) for run in runs)
    )
    histories = [RunDirectory(run.directory).read_metrics() for run in runs]
    return ArmResult(plan, runs, [run.read_result() for run in runs], histories)


def _summarize_arm(arm: ArmResult, metric: str, is_swept: bool) -> Row:
    row: Row = {
        "arm": arm.plan.arm.name,
        "parameters": arm.plan.parameter_count,
        "seconds": fmean(history[-1]["seconds"] if history else 0 for history in arm.histories),
    }
    if is_swept:
        row["lr"] = arm.runs[0].options["lr"]
    if arm.results[0]["at_once"] is not None:
        row["at_once"] = fmean(result["at_once"] for result in arm.results)
    return row | dict.fromkeys([metric, "sd", "difference", "margin"])


def _compare_with_baseline(values: list[float], seed_count: int, metric: str, baseline: Row | None) -> Row:
    if len(values) < seed_count:
        return {"verdict": f"diverged in {seed_count - len(values)} of {seed_count} seeds"}
    columns: Row = {metric: fmean(values), "sd": stdev(values) if seed_count > 1 else None}
    if baseline is None:
        return columns | {"verdict": "baseline"}
    if baseline[metric] is None:
        return columns | {"verdict": "the baseline diverged"}
    difference = compute_paired_difference(values, baseline["values"])
    return columns | {"difference": difference.mean, "margin": difference.margin, "verdict": difference.verdict}


def _create_series(arm: ArmResult, metric: str) -> Series:
    curves = [
        RunCurves(history, _get_unit_factor(result, metric), result.get("by_position", []), bool(result["diverged"]))
        for history, result in zip(arm.histories, arm.results, strict=True)
    ]
    return Series(arm.plan.arm.name, curves, arm.plan.toml)


def _get_unit_factor(result: dict[str, Any], metric: str) -> float:
    """Return the factor that converts a run's nats per token to the unit of `metric`, or NaN if it is unknown."""
    if metric == "loss":
        return 1.0
    if "loss" in result:
        return result["bits_per_byte"] / result["loss"]
    return result.get("tokens_per_byte", math.nan) / math.log(2)


def _describe_setup(study: Study, plans: list[ArmPlan]) -> dict[str, str]:
    budget = plans[0].budget
    budget_text = f"{budget.steps:,} steps of {budget.batch_size} × {budget.block_size} tokens"
    if {"steps", "epochs"} & set(study.varied_names):
        budget_text += " for the baseline"
    else:
        budget_text = f"{budget.token_count:,} tokens for each run ({budget_text})"
    setup = {
        "Model": ", ".join(dict.fromkeys(str(plan.arm.model) for plan in plans)),
        "Data": plans[0].data_description,
        "Seeds": str(study.seeds),
        "Budget": budget_text,
    }
    if study.set:
        setup["Model"] += " with " + ", ".join(f"{key}={value}" for key, value in study.set.items())
    if study.lr_sweep:
        setup["Learning rates"] = ", ".join(f"{lr:g}" for lr in study.lr_sweep) + "; each arm is shown at its best"
    return setup
