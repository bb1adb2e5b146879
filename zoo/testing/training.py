"""Checks of trainers, optimizers, schedules, loggers and evaluation tasks."""

import json
import math
import tempfile
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.evaluation.evaluate import evaluate
from zoo.interfaces.training import IGNORE_INDEX, Batch, Trainer
from zoo.model.assembly import use_seed
from zoo.pretrained.model import Model
from zoo.testing.assertions import assert_close, assert_true
from zoo.testing.model_inputs import TRAINING_TEXT, sample_token_ids
from zoo.testing.part_under_test import PartUnderTest
from zoo.training.setup import prepare_training
from zoo.training.train import train

STEP_COUNT = 20
TRAINER_CONTEXT_LENGTH = 256
# The rows for a trainer that defines `encode_row` and has no `example_rows`, with commonly used column names.
DEFAULT_ROWS = [
    {"text": "A fine film.", "label": 1, "prompt": "1 + 1 =", "answer": "2", "chosen": " 2", "rejected": " three"},
    {"text": "Dull.", "label": 0, "prompt": "10 + 10 =", "answer": "20", "chosen": " twenty", "rejected": " 0"},
]


def sums_over_its_loss_terms(part: PartUnderTest) -> None:
    """A batch's loss, term count and validation metric are the sums of its rows', and the loss has a gradient."""
    model = part.build_host_model(context_length=TRAINER_CONTEXT_LENGTH)
    injected_arguments = {"teacher": part.build_host_model(context_length=TRAINER_CONTEXT_LENGTH, seed=1)}
    batch = _create_batch(part, model, injected_arguments)
    row_batches = [_select_row(batch, index) for index in range(len(batch.ids))]

    def call_method(name: str, *arguments: Any) -> Tensor:
        with use_seed("trainer"):  # Each call gets a new trainer, because one may count its steps.
            trainer = part.create_instance({"model": model, "steps": STEP_COUNT, **injected_arguments})
        return torch.as_tensor(getattr(trainer, name)(*arguments)).float()

    def assert_sum_over_rows(name: str, *arguments: Any, advice: str) -> None:
        total = call_method(name, *arguments, batch)
        assert_true(total.ndim == 0 and total.isfinite(), f"`{name}` must return one finite number, got {total}.")
        is_random = not torch.equal(total, call_method(name, *arguments, batch))  # It may sample from the model.
        if not is_random:
            row_totals = torch.stack([call_method(name, *arguments, row_batch) for row_batch in row_batches])
            assert_close(total, row_totals.sum(), f"`{name}` of a batch is not the sum of its rows'. {advice}")

    assert_sum_over_rows("forward", model, advice="Use reduction='sum', and skip padding and targets of -100.")
    assert_sum_over_rows("count_loss_terms", advice="Count the terms of the loss, and no padding.")
    if part.part_class.compute_validation_metric is not Trainer.compute_validation_metric:
        with torch.no_grad():
            assert_sum_over_rows("compute_validation_metric", model, advice="Return a sum, not a mean.")

    loss = call_method("forward", model, batch)
    assert_true(loss.requires_grad, "No gradient reaches the model: the loss does not require one.")
    loss.backward()
    assert_true(any(parameter.grad is not None for parameter in model.parameters()), "No gradient reaches the model.")


def lowers_the_loss(part: PartUnderTest) -> None:
    """A short training run with the part ends below its first loss."""
    options: dict[str, Any] = {"loggers": [part.table]} if part.kind == "logger" else {part.kind: part.table}
    options |= {"steps": STEP_COUNT, "eval_every": STEP_COUNT, "batch_size": 4, "lr": 3e-3}
    with tempfile.TemporaryDirectory() as directory:
        result = train(part.build_host_model(), TRAINING_TEXT, directory, **options)
    first_loss = result.history[0]["loss"]
    assert_true(
        result.val_loss is not None and result.val_loss < first_loss,
        f"The loss did not fall in {STEP_COUNT} steps: it went from {first_loss} to {result.val_loss}.",
    )


def keeps_its_state_in_tensors(part: PartUnderTest) -> None:
    """Each parameter is in exactly one optimizer, and all optimizer state is tensors."""
    model = part.build_host_model()
    optimizers = part.create_instance({"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.0})(model.tensors())
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    optimized_ids = sorted(id(parameter) for group in groups for parameter in group["params"])
    expected_ids = sorted(id(parameter) for parameter in model.parameters())
    assert_true(optimized_ids == expected_ids, "Each parameter must be in exactly one optimizer.")

    model(sample_token_ids(1, 4)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        for state in optimizer.state.values():
            for name, value in state.items():
                assert_true(
                    isinstance(value, Tensor),
                    f'Its state "{name}" is a {type(value).__name__}, and a checkpoint stores only tensors.',
                )


def gives_a_multiplier_for_every_step(part: PartUnderTest) -> None:
    """The schedule is a pure function of the step, with finite and non-negative values."""
    for step_count, warmup_steps in ((1, 0), (50, 5)):
        schedule = part.create_instance({"steps": step_count, "warmup": warmup_steps})
        multipliers = {step: schedule(step) for step in range(step_count)}
        for step, multiplier in multipliers.items():
            assert_true(0 <= multiplier < math.inf, f"It gives {multiplier} at step {step} of {step_count}.")
        multipliers_in_reverse = {step: schedule(step) for step in reversed(range(step_count))}
        assert_true(
            multipliers_in_reverse == multipliers, "Its value must depend only on `step`, not on earlier calls."
        )


def gives_the_same_metrics_twice(part: PartUnderTest) -> None:
    """Two evaluations give the same JSON-serializable metrics, which include "method"."""
    model = part.build_host_model()
    metrics = evaluate(model, part.part_class.example_rows, part.table)
    repeated_metrics = evaluate(model, part.part_class.example_rows, part.table)
    assert_true(json.dumps(metrics) == json.dumps(repeated_metrics), f"It gave {metrics}, then {repeated_metrics}.")
    assert_true("method" in metrics, 'It must describe how it measures, under the key "method".')


def _create_batch(part: PartUnderTest, model: Model, injected_arguments: dict[str, Any]) -> Batch:
    """Return a batch of two rows that differ in length, encoded by the trainer if it defines `encode_row`."""
    if part.part_class.encode_row is Trainer.encode_row:
        token_ids = sample_token_ids(2, 9)
        targets = token_ids[:, 1:].clone()
        targets[1, 5:] = IGNORE_INDEX
        return Batch(token_ids[:, :-1], targets)
    rows = getattr(part.part_class, "example_rows", DEFAULT_ROWS)
    try:
        setup = prepare_training(model, rows, rows, [{"trainer": part.table}], injected_arguments=injected_arguments)
    except ZooError as error:
        if rows is DEFAULT_ROWS:
            raise SkipTest("it needs `example_rows`, a list of rows that `encode_row` accepts") from error
        raise
    return setup.train_dataset.get_training_batch(step=0, batch_size=2, seed=0)


def _select_row(batch: Batch, index: int) -> Batch:
    """Return one row of `batch` as a batch of its own, without its padding."""
    row = batch.map_tensors(lambda tensor: tensor[index : index + 1])
    if not row.extras:
        length = int(row.scored.sum())
        return row.map_tensors(lambda tensor: tensor[:, :length])
    extras = dict(row.extras)
    for name, mask in row.extras.items():
        if name.endswith("_mask") and mask.ndim == 2 and name.removesuffix("_mask") in extras:
            length = int(mask.sum())
            extras |= {key: row.extras[key][:, :length] for key in (name, name.removesuffix("_mask"))}
    length = extras["ids"].shape[1] if "ids" in extras else row.ids.shape[1]
    return Batch(row.ids[:, :length], row.targets[:, :length], extras=extras)
