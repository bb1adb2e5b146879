"""`zoo.distill`: the training loop with a teacher, and defaults that suit it."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import torch

from zoo.compression.calibration_data import HELD_OUT_TOKENS, generate_calibration_text
from zoo.config.options import check_option_names, get_dataclass_options
from zoo.config.training_options import FOREIGN_OPTION_NAMES, TrainingKeywords, TrainingOptions, parse_training_config
from zoo.data.sources import DataSource
from zoo.errors import ZooError, add_error_context
from zoo.pretrained.loading import load
from zoo.pretrained.model import Model
from zoo.pretrained.rebuild import initialize_from_teacher, replace_in_place
from zoo.pretrained.resolver import RegistrySource, resolve_registry
from zoo.registry.part_config import find_part, to_part_table
from zoo.registry.registry import PluginSource, Registry
from zoo.training.model_source import ModelSource, open_model_source
from zoo.training.parallel import select_local_device
from zoo.training.result import TrainingResult
from zoo.training.run_directory import RunDirectory
from zoo.training.train import TrainingJob, check_no_loading_arguments

# For a student that has weights. With few tokens, many small steps recover more accuracy than a few large ones.
RECOVERY_DEFAULTS = {
    "steps": 100,
    "batch_tokens": 256,
    "lr": 2e-4,
    "dropout": False,
    "precision": "fastest",
    "eval_tokens": 1024,
}
GENERATED_TOKEN_COUNT = 32768


class DistillationKeywords(TrainingKeywords, total=False):
    """The keyword arguments of `zoo.train`, and the options of the default distillation trainer."""

    temperature: float
    labels: float
    reverse: bool
    hidden: float
    top_k: int | None


def distill(
    student: Model | str | Path,
    teacher: Model | str | Path,
    data: DataSource | None = None,
    out: str | Path | None = None,
    *,
    val_data: DataSource | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **options: Unpack[DistillationKeywords],
) -> TrainingResult:
    """Train `student`, in place, to predict what `teacher` predicts.

    A student with no weights starts from the teacher's, where the shapes match. Without `data`, the teacher generates
    the training text. The other arguments are those of `zoo.train`, and `options` may include the trainer's own.

    Raises:
        ZooError: If the models differ in their tokenizer or architecture type, and as `zoo.train` does.
    """
    plugins = list(plugins)
    if isinstance(student, Model):
        check_no_loading_arguments(student, device=device, registry=registry, plugins=plugins)
    resolved_registry = student.registry if isinstance(student, Model) else resolve_registry(registry, plugins)
    training_options = move_trainer_options(resolved_registry, options)
    parse_training_config(resolved_registry, training_options)  # An invalid option fails before any work.
    if out is not None:
        RunDirectory(out).read_record(resume)
        RunDirectory(out).check_resumable()

    if not isinstance(student, Model):
        local_device = select_local_device(str(device or "cpu"))
        student = open_model_source(student, resolved_registry, options, has_output=False, device=local_device).model
    if not isinstance(teacher, Model):
        teacher = load(teacher, device=student.device, registry=resolved_registry)
    _check_comparable(student, teacher)

    from_scratch = parse_training_config(resolved_registry, student.variant.training, training_options).from_scratch
    has_weights = student.load_report is None or bool(student.load_report.loaded)
    if not has_weights and not from_scratch and student.variant["emb_dim"] == teacher.variant["emb_dim"]:
        logging.getLogger("zoo").warning("%s starts from the teacher's own layers.", student.variant.name)
        replace_in_place(student, initialize_from_teacher(student, teacher))
        has_weights = True
    if data is None:
        data = generate_calibration_text(teacher, GENERATED_TOKEN_COUNT, "train")
        val_data = val_data or generate_calibration_text(teacher, HELD_OUT_TOKENS // 2, "validate")

    defaults = RECOVERY_DEFAULTS if has_weights and not from_scratch else {}
    option_tables = [defaults, student.variant.training, training_options]
    return TrainingJob(ModelSource(student), data, out, val_data, resume, option_tables, {"teacher": teacher}).run()


def move_trainer_options(registry: Registry, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` as training options, with those of the distillation trainer moved into the "trainer" table."""
    with add_error_context("trainer"):
        trainer_table = to_part_table(options.get("trainer") or registry.catalog.defaults["distiller"])
        trainer_option_names = find_part(registry, "trainer", trainer_table.get("type")).options
    training_option_names = get_dataclass_options(TrainingOptions)
    check_option_names(options, [*training_option_names, *trainer_option_names], FOREIGN_OPTION_NAMES)
    training_options = {name: value for name, value in options.items() if name in training_option_names}
    trainer_table |= {name: value for name, value in options.items() if name not in training_option_names}
    return training_options | {"trainer": trainer_table}


def _check_comparable(student: Model, teacher: Model) -> None:
    if teacher is student:
        raise ZooError("the teacher and the student are one object. Load the model twice.")
    names = f"{student.variant.name} and {teacher.variant.name}"
    if student.tokenizer.fingerprint() != teacher.tokenizer.fingerprint():
        raise ZooError(f"{names} differ in their tokenizer, so their predictions cannot be compared.")
    if (student.encoder is None) != (teacher.encoder is None):
        raise ZooError(f"only one of {names} has an encoder, so their predictions cannot be compared.")
