"""Creates a run's trainer, and restores a saved one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from zoo.config.training_options import TrainingOptions
from zoo.errors import ZooError, add_error_context, format_truncated_list
from zoo.interfaces.training import Trainer
from zoo.model.assembly import use_seed
from zoo.pretrained.loading import load
from zoo.pretrained.model import Model
from zoo.registry.part_config import parse_part_config
from zoo.training.run_directory import RECORD_FILE, TRAINER_FILE, RunDirectory
from zoo.training.training_module import collect_trainer_tensors


def create_trainer(model: Model, options: TrainingOptions, injected_arguments: Mapping[str, Any]) -> Trainer:
    """Return the trainer that `options` name, seeded by `options.seed` and on the device of `model`.

    Its constructor may ask for `model`, `steps` (1 while it is unresolved), `lora` and `injected_arguments`.
    """
    available = {"model": model, "steps": options.steps or 1, "lora": options.lora, **injected_arguments}
    with use_seed(options.seed, "trainer"):
        trainer: Trainer = options.trainer.create_part(available)
    return trainer.to(model.device)


def load_trainer(
    run_directory: str | Path,
    model: Model | None = None,
    *,
    trainer_class: type[Trainer] | None = None,
    **injected_arguments: Any,
) -> Trainer:
    """Return the trainer of a run, in evaluation mode, with the parameters that were saved with its model.

    Args:
        run_directory: The `out` of `zoo.train`.
        model: The model for the trainer's constructor. By default, the run's model is loaded.
        trainer_class: The trainer's class, if it was passed as a class instead of by a registered name.
        **injected_arguments: Whatever else the constructor asks for, such as `teacher`.

    Raises:
        ZooError: If the directory is not a run, or if the saved tensors do not fit the trainer.
    """
    directory = RunDirectory(run_directory)
    if not (directory.path / RECORD_FILE).is_file() or not (record := directory.read_record(resume=True)):
        raise ZooError(f"{directory.path} is not a run: it has no {RECORD_FILE}.")
    if model is None:
        model = load(directory.path)
    stored_options = record["options"]
    table = stored_options["trainer"]
    if trainer_class is not None:
        table = table | {"type": trainer_class}
    elif table["type"].startswith("<"):
        raise ZooError(f"{directory.path} was trained with the class {table['type']}. Pass it as trainer_class.")

    with add_error_context(str(directory.path)):
        config = parse_part_config(model.registry, "trainer", table)
    options = TrainingOptions(trainer=config, **{name: stored_options[name] for name in ("steps", "lora", "seed")})
    trainer = create_trainer(model, options, injected_arguments)
    _load_trainer_tensors(trainer, model, directory.path / TRAINER_FILE)
    return trainer.eval()


@torch.no_grad()
def _load_trainer_tensors(trainer: Trainer, model: Model, path: Path) -> None:
    tensors = collect_trainer_tensors(trainer, model)
    stored_tensors = load_file(path) if path.is_file() else {}
    shapes = {(name, tensor.shape) for name, tensor in tensors.items()}
    stored_shapes = {(name, tensor.shape) for name, tensor in stored_tensors.items()}
    if mismatched_names := sorted({name for name, _ in shapes ^ stored_shapes}):
        raise ZooError(f"{path} is missing or does not fit the trainer in: {format_truncated_list(mismatched_names)}.")
    for name, tensor in tensors.items():
        tensor.copy_(stored_tensors[name])
