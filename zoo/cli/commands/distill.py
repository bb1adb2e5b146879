"""`zoo distill`."""

from typing import Any

import click

from zoo.cli.comparing import print_comparison
from zoo.cli.flags import ModelLoader, add_model_flags, json_flag
from zoo.cli.training_flags import (
    TrainingCommand,
    add_data_flags,
    is_main_process,
    open_for_training,
    parse_training_flags,
    run_interruptibly,
    summarize_result,
)
lazy from zoo.compression.distill import distill, move_trainer_options


@click.command("distill", cls=TrainingCommand)
@click.argument("name", metavar="STUDENT")
@click.option(
    "--teacher",
    "teacher_name",
    required=True,
    metavar="MODEL",
    help="The model to imitate, which may be quantized. --set does not apply to it.",
)
@add_data_flags(required=False)
@click.option("--out", required=True, type=click.Path(), help="The run directory, which is also the trained student.")
@click.option("--resume", is_flag=True, help="Continue the run in that directory.")
@click.option("--temperature", help="Softmax temperature of both models' predictions.")
@click.option("--labels", help="Fraction of next-token cross-entropy in the loss.")
@click.option("--reverse", is_flag=True, default=None, help="Use the reverse KL divergence.")
@click.option("--hidden", help="Weight of the loss on the final hidden states.")
@click.option("--top-k", help="Cache this many of the teacher's log-probabilities per token, for later epochs.")
@json_flag
@add_model_flags
def command(
    name: str,
    teacher_name: str,
    data: Any,
    val_data: Any,
    out: str,
    resume: bool,
    as_json: bool,
    model_loader: ModelLoader,
    **flags: Any,
) -> None:
    """Train a student to predict what a teacher predicts. Without --data, the teacher generates the text."""
    options = move_trainer_options(model_loader.registry, parse_training_flags(flags, model_loader))
    student = open_for_training(name, model_loader, options, is_disposable=False).model
    teacher = ModelLoader({}, model_loader.placement).load_model(teacher_name, device=student.device, dtype="float32")
    result = run_interruptibly(
        lambda: distill(student, teacher, data, out, val_data=val_data, resume=resume, **options), out
    )
    if is_main_process():
        print_comparison((teacher, student), data, val_data, as_json, summarize_result(result, out))
