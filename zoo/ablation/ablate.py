"""`zoo.ablate`: plans a study, carries out its unfinished runs, and reports the result."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from zoo.ablation.planning import ArmPlan, StudyPlanner
from zoo.ablation.results import write_results
from zoo.ablation.study import STUDY_KEYS, Study, read_study_file
from zoo.ablation.study_directory import StudyDirectory
from zoo.ablation.workers import execute_runs
from zoo.checkpoint.transforms import fingerprint_tensors
from zoo.errors import ZooError, import_optional
from zoo.filesystem import check_output_is_not_input, get_cache_directory
from zoo.hardware import resolve_device
from zoo.model.addresses import derive_seed
from zoo.pretrained.model import Model
from zoo.pretrained.resolver import RegistrySource, resolve_registry
from zoo.registry.registry import PluginSource
from zoo.reports.tables import Row

MAX_SINGLE_CORE_PARAMETERS = 20_000_000  # A larger model keeps all cores busy in a single run.


def ablate(
    model: Model | str | Path,
    vary: Mapping[str, Sequence[Any]] | None = None,
    data: Any = None,
    out: str | Path | None = None,
    *,
    dry_run: bool = False,
    jobs: int | None = None,
    device: str = "cpu",
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **keywords: Any,
) -> list[Row]:
    """Train a model with each combination of `vary` and several seeds, and compare each arm with the first.

    Args:
        model: A model, its name or directory, or the path of a study file.
        vary: The values to try for each variant key or training option.
        data: The training data, as for `zoo.train`.
        out: The directory for the runs, the tables and `report.html`. Finished runs in it are reused.
        dry_run: Only validate the arms, and return their parameter counts and estimated times.
        jobs: How many runs train at once. The default is one for each GPU or, for a small model, each core.
        device: Where to train.
        registry: A `Registry`, or a registry file.
        plugins: Plugin files or modules to load.
        **keywords: The other keys of a study file (`seeds`, `set`, `lr_sweep`, `one_at_a_time`, `val_data`),
            and training options for every arm.

    Returns:
        A row for each arm, with its loss, its difference from the baseline and the verdict.

    Raises:
        ZooError: An arm is invalid, or `out` holds something other than a study. Nothing has trained by then.
    """
    for module_name in ("loky", "plotly", "scipy"):
        import_optional(module_name, "reports")
    registry = model.registry if isinstance(model, Model) else resolve_registry(registry, plugins)
    study = _create_study(model, {"vary": vary, "data": data} | keywords)
    if study.data is None:
        raise ZooError("a study needs data to train on (--data).")
    if out is None and not dry_run:
        raise ZooError("a study needs an output directory (--out).")
    if out is not None:
        check_output_is_not_input(out, _list_data_paths(study), include_subdirectories=True)
    if device == "auto":
        device = resolve_device(device).type

    directory = StudyDirectory(out)
    plans = StudyPlanner(study, registry, directory, device).plan_arms()
    if dry_run:
        return [_estimate_remaining_work(plan) for plan in plans]

    directory.write_marker([plan.arm.name for plan in plans])
    unfinished_runs = {run.directory: run for plan in plans for run in plan.runs if not run.is_finished}
    if unfinished_runs:
        execute_runs(list(unfinished_runs.values()), device, jobs or _choose_worker_count(plans, device))
    return write_results(study, plans, directory.path)


def _create_study(model: Model | str | Path, keywords: dict[str, Any]) -> Study:
    table: dict[str, Any] = {"model": model}
    if isinstance(model, Model):
        table["model"] = _save_for_workers(model)
        keywords.setdefault("from_scratch", model.load_report is not None and not model.load_report.loaded)
    elif str(model).lower().endswith(".toml"):
        table = read_study_file(Path(model))

    for name, value in keywords.items():
        if value is None:
            continue
        if name not in STUDY_KEYS:
            name, value = "training", {name: value}
        if isinstance(value, Mapping) and isinstance(table.get(name), Mapping):
            value = {**table[name], **value}
        table[name] = value
    return Study(vary=table.pop("vary", {}), **table)


def _save_for_workers(model: Model) -> Path:
    """Return a directory in the cache from which each run can load a live model."""
    key = derive_seed(model.variant.to_table(), fingerprint_tensors(model.tensors().items()))
    directory = get_cache_directory("models") / f"{key:x}"
    if not directory.exists():
        model.save(directory)
    return directory


def _list_data_paths(study: Study) -> list[str | Path]:
    paths = []
    for source in (study.data, study.val_data):
        items = source if isinstance(source, list | tuple) else [source]
        paths += [item for item in items if isinstance(item, str | Path)]
    return paths


def _estimate_remaining_work(plan: ArmPlan) -> Row:
    run_count = sum(not run.is_finished for run in plan.runs)
    return {
        "arm": plan.arm.name,
        "parameters": plan.parameter_count,
        "runs": run_count,
        "seconds": run_count * plan.estimated_seconds,
    }


def _choose_worker_count(plans: list[ArmPlan], device: str) -> int:
    if device == "cuda":
        return torch.cuda.device_count()
    is_small = max(plan.parameter_count for plan in plans) < MAX_SINGLE_CORE_PARAMETERS
    return torch.get_num_threads() if is_small and device == "cpu" else 1
