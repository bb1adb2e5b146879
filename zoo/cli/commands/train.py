"""`zoo train`."""

from dataclasses import asdict
from typing import Any

import click

from zoo.cli.flags import ModelLoader, add_model_flags, json_flag
from zoo.cli.printing import print_json
from zoo.cli.training_flags import (
    TrainingCommand,
    add_data_flags,
    is_main_process,
    open_for_training,
    parse_training_flags,
    run_interruptibly,
    summarize_result,
)
lazy from zoo.training.dry_run import describe_training_data
lazy from zoo.training.result import TrainingResult
lazy from zoo.training.train import TrainingJob


@click.command("train", cls=TrainingCommand)
@click.argument("name", metavar="MODEL")
@add_data_flags(required=True)
@click.option("--out", type=click.Path(), help="The run directory, which is also the trained model.")
@click.option("--resume", is_flag=True, help="Continue the run in that directory.")
@click.option("--dry-run", is_flag=True, help="Only describe the data and the resolved options; --out is not needed.")
@json_flag
@add_model_flags
def command(
    name: str,
    data: Any,
    val_data: Any,
    out: str | None,
    resume: bool,
    dry_run: bool,
    as_json: bool,
    model_loader: ModelLoader,
    **flags: Any,
) -> None:
    """Train a model from scratch, or fine-tune it."""
    options = parse_training_flags(flags, model_loader)
    if dry_run:
        model = open_for_training(name, model_loader, options, is_disposable=False).model
        report = describe_training_data(model, data, val_data, [model.variant.training, options])
        if as_json:
            print_json(asdict(report))
        else:
            click.echo(report)
        return
    if out is None:
        raise click.UsageError("Missing option '--out'.")

    source = open_for_training(name, model_loader, options, is_disposable=True)
    job = TrainingJob(source, data, out, val_data, resume, [source.model.variant.training, options])
    result = run_interruptibly(job.run, out)
    if not is_main_process():
        return
    if as_json:
        print_json(summarize_result(result, out))
        return
    if result.sample:
        click.echo(f"{result.sample}\n", err=True)
    click.echo(f"{_describe_best_step(result)} Saved in {out}.")


def _describe_best_step(result: TrainingResult) -> str:
    values = []
    if result.val_loss is not None:
        values.append(f"loss {result.val_loss:.4f}")
    if result.val_metric not in (None, result.val_loss):
        values.append(f"metric {result.val_metric:.4f}")
    if not values:
        return f"Finished {result.steps} steps."
    return f"Validation {' and '.join(values)} at step {result.best_step} of {result.steps}."
