"""Expands a study into runs. Every arm is tried before any trains, and all get the baseline's token budget."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any

import tomlkit

from zoo.ablation.runs import Run, load_arm_model
from zoo.ablation.study import MODEL_KEYS, Arm, Study
from zoo.ablation.study_directory import StudyDirectory
from zoo.errors import add_error_context
from zoo.inspection.costs import count_parameters
from zoo.pretrained.model import Model
from zoo.registry.registry import Registry
from zoo.training.run_record import fingerprint_plugin_sources
from zoo.training.setup import Setup, prepare_training
from zoo.training.trainer_factory import create_trainer
from zoo.training.training_module import TrainingModule

RECOVERY_DEFAULTS = {"steps": 30, "batch_size": 4, "lr": 1.5e-4, "eval_every": 10, "eval_tokens": 1024}
"""Training options for arms that start from pretrained weights."""

RECOVERY_BLOCK_SIZE = 128
STEP_OVERHEAD_FACTOR = 1.3  # A whole step, with the optimizer and validation, over its forward and backward passes.


@dataclass(frozen=True)
class TokenBudget:
    """How much an arm trains."""

    steps: int
    batch_size: int
    block_size: int

    @property
    def token_count(self) -> int:
        return self.steps * self.batch_size * self.block_size


@dataclass(frozen=True)
class ArmPlan:
    """An arm with its runs, and what the report says about it."""

    arm: Arm
    parameter_count: int
    toml: str
    tokenizer_fingerprint: str
    data_description: str
    budget: TokenBudget
    estimated_seconds: float  # For one run.
    runs_by_learning_rate: list[list[Run]]  # Each inner list has a run for each seed.

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.runs_by_learning_rate for run in runs]


@dataclass(frozen=True)
class StudyPlanner:
    study: Study
    registry: Registry
    directory: StudyDirectory
    device: str

    def plan_arms(self) -> list[ArmPlan]:
        plans: list[ArmPlan] = []
        for arm in self._list_arms():
            with add_error_context(arm.name):
                plans.append(self._plan_arm(arm, plans[0].budget if plans else None))
        return plans

    def _list_arms(self) -> list[Arm]:
        """With pretrained weights, the baseline is the model without a swap, also if no arm is that model."""
        arms = self.study.list_arms()
        if any(key in self.study.vary for key in MODEL_KEYS):
            return arms
        unchanged_arm = self.study.create_arm({})
        unchanged_model = load_arm_model(unchanged_arm, self.registry)
        if not _is_pretrained(unchanged_model):
            return arms
        with add_error_context(arms[0].name):
            is_swapped = load_arm_model(arms[0], self.registry).variant.stacks != unchanged_model.variant.stacks
        return [unchanged_arm, *arms] if is_swapped else arms

    def _plan_arm(self, arm: Arm, baseline_budget: TokenBudget | None) -> ArmPlan:
        model = load_arm_model(arm, self.registry, device=self.device)
        options = _get_default_options(model, baseline_budget) | arm.training
        setup = self._prepare_training(model, options)
        resolved: Any = setup.options
        budget = TokenBudget(resolved.steps, resolved.batch_size, resolved.block_size)
        if baseline_budget and not {"steps", "epochs"} & set(self.study.varied_names):
            tokens_per_step = budget.batch_size * budget.block_size
            budget = replace(budget, steps=max(round(baseline_budget.token_count / tokens_per_step), 1))
        options = {key: value for key, value in options.items() if key not in ("epochs", "from_scratch")}
        options["steps"] = budget.steps

        runs_by_seed = [self._create_runs(arm, options | {"seed": seed}) for seed in range(self.study.seeds)]
        table = model.variant.to_table() | {"training": model.variant.training | options}
        return ArmPlan(
            arm=arm,
            parameter_count=count_parameters(model),
            toml=tomlkit.dumps({"variants": {"arm": json.loads(json.dumps(table, default=str))}}),
            tokenizer_fingerprint=model.tokenizer.fingerprint(),
            data_description=str(setup.summaries[0].data),
            budget=budget,
            estimated_seconds=budget.steps * _time_training_step(model, setup),
            runs_by_learning_rate=[list(runs) for runs in zip(*runs_by_seed, strict=True)],
        )

    def _create_runs(self, arm: Arm, options: dict[str, Any]) -> list[Run]:
        """Return one seed's run for each learning rate."""
        model = load_arm_model(arm, self.registry, options["seed"], self.device)
        setup = self._prepare_training(model, options)
        runs = []
        for rate_option in [{"lr": lr} for lr in self.study.lr_sweep] or [{}]:
            run_setup = replace(setup, options=replace(setup.options, **rate_option))  # type: ignore[arg-type]
            record = run_setup.build_record({}) | {"plugin_sources": fingerprint_plugin_sources(model, setup.options)}
            directory = self.directory.locate_run(record, run_setup)
            runs.append(Run(arm, options | rate_option, self.study.data, self.study.val_data, directory, self.registry))
        return runs

    def _prepare_training(self, model: Model, options: dict[str, Any]) -> Setup:
        return prepare_training(model, self.study.data, self.study.val_data, [model.variant.training, options])


def _is_pretrained(model: Model) -> bool:
    return bool(model.load_report and model.load_report.loaded)


def _get_default_options(model: Model, baseline_budget: TokenBudget | None) -> dict[str, Any]:
    context_length = model.variant["context_length"]
    options: dict[str, Any] = {}
    if _is_pretrained(model):
        options = RECOVERY_DEFAULTS | {"block_size": min(RECOVERY_BLOCK_SIZE, context_length)}
    if baseline_budget:
        options["batch_size"] = baseline_budget.batch_size
        if baseline_budget.block_size <= context_length:
            options["block_size"] = baseline_budget.block_size
    return options


def _time_training_step(model: Model, setup: Setup) -> float:
    """Return an estimate in seconds. This also shows that the arm can train at all."""
    options: Any = replace(setup.options, compile=False)
    module = TrainingModule(model, create_trainer(model, options, {}), options)
    batch = setup.train_dataset.get_training_batch(0, options.micro_batch_size, 0)
    batch = batch.map_tensors(lambda tensor: tensor.to(model.device))
    with module.attach_to_model():
        module(batch).backward()  # Warms up.
        start_time = time.perf_counter()
        module(batch).backward()
        seconds = time.perf_counter() - start_time
    return STEP_OVERHEAD_FACTOR * seconds * options.batch_size / options.micro_batch_size
