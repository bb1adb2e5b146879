"""Saves and restores a run: its best model, and a checkpoint from which it resumes exactly.

Files hold whole tensors, so a run resumes on any number of processes. Tensors are gathered and written, or read and
sharded, one at a time.
"""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.checkpoint.model_files import SAFETENSORS_WEIGHTS
from zoo.checkpoint.repository import Files
from zoo.checkpoint.tensors import open_tensors
from zoo.checkpoint.writer import save_as
from zoo.errors import ZooError
from zoo.filesystem import read_json, write_json
from zoo.training.diagnostics import DivergenceError, describe_divergence
from zoo.training.parallel import all_reduce_tensor, distribute_like, get_local_shard, get_rank
from zoo.training.run_directory import TRAINER_FILE, RunDirectory
from zoo.training.saved_model import stream_saved_model
from zoo.training.state import BestWeights, TrainerState
from zoo.training.step import TrainingStep
from zoo.training.tensor_stream import TensorStream
from zoo.training.training_module import TRAINER_PREFIX

PROGRESS_FILE = "progress.json"
TRAINING_TO_SAVING_TIME_RATIO = 20
MIN_SAVE_INTERVAL_SECONDS = 5
ASSUMED_WRITE_BYTES_PER_SECOND = 1e8  # until the first save has been timed


class Checkpointer:
    """Decides when to save a run, and writes and reads its tensors. All processes call its methods together.

    Args:
        directory: The run's output directory.
        step: Gives the weights and the optimizers.
        best_weights: The weights of the best validation.
        transforms: The transforms to record in the saved model's manifest.
    """

    def __init__(
        self, directory: RunDirectory, step: TrainingStep, best_weights: BestWeights, transforms: list[dict[str, Any]]
    ) -> None:
        self.directory = directory
        self.strategy = step.strategy
        self.module = step.strategy.module
        self.best_weights = best_weights
        self.transforms = transforms
        self.optimizers_by_parameter = {
            parameter: optimizer
            for optimizer in step.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self.checkpoint_step: int | None = None
        self.model_step: int | None = None
        self.last_save_time = time.monotonic()
        parameter_bytes = sum(parameter.numel() * parameter.itemsize for parameter in self.strategy.parameters.values())
        self.save_seconds = parameter_bytes / ASSUMED_WRITE_BYTES_PER_SECOND

    def is_save_due(self, step: int) -> bool:
        """Return whether to save after `step`. Processes may disagree, unless the option `save_every` is set."""
        if self.module.options.save_every:
            return step % self.module.options.save_every == 0
        interval = max(TRAINING_TO_SAVING_TIME_RATIO * self.save_seconds, MIN_SAVE_INTERVAL_SECONDS)
        return time.monotonic() - self.last_save_time > interval

    def save_run(self, state: TrainerState) -> None:
        """Write the checkpoint and the best model, unless they are already up to date.

        Raises:
            DivergenceError: If a weight is not finite. Nothing is written.
        """
        start_time = time.monotonic()
        self._check_weights_finite(state.step)
        # The checkpoint comes first, because a model with no checkpoint cannot be resumed.
        if self.checkpoint_step != state.step:
            self._save_checkpoint(state)
            self.checkpoint_step = state.step
        model_step = state.best_step if self.best_weights.shards else state.step
        if self.model_step != model_step:
            self._save_model()
            self.model_step = model_step
        self.last_save_time = time.monotonic()
        self.save_seconds = self.last_save_time - start_time

    @torch.no_grad()
    def restore_run(self) -> TrainerState:
        """Load the last checkpoint, and return its state. Without a checkpoint, return the initial state."""
        checkpoint_path = self.directory.find_last_checkpoint()
        if checkpoint_path is None:
            return TrainerState()
        state = self._read_state(checkpoint_path)
        tensors = self.best_weights.tensors
        readers = open_tensors(Files(str(checkpoint_path)))
        for address in self.strategy.trained_addresses:
            if f"last/{address}" not in readers:
                raise ZooError(f"{checkpoint_path} has no tensor for the trained parameter {address}.")

        for key, read_tensor in readers.items():
            section, _, address = key.partition("/")
            if section == "optimizer":
                self._restore_optimizer_tensor(address, read_tensor)
            elif section == "last" and address in tensors:
                tensors[address].copy_(distribute_like(read_tensor(), tensors[address]))
            elif section == "best" and address in tensors and self.module.has_validation_metric:
                self.best_weights.load_tensor(address, read_tensor())
        self.checkpoint_step = state.step
        return state

    def _read_state(self, checkpoint_path: Path) -> TrainerState:
        progress = read_json(checkpoint_path / PROGRESS_FILE)
        try:
            state = TrainerState(**progress)
        except TypeError as error:
            raise ZooError(f"{checkpoint_path / PROGRESS_FILE} is damaged, or from a newer gpt-zoo: {error}") from None
        if "best_metric" not in progress:  # It was saved when `val_loss` selected the best step for every trainer.
            if self.module.validates_on_next_token_loss:
                state.best_metric = state.best_loss
            else:
                state.since_best = 0
        return state

    def _restore_optimizer_tensor(self, key: str, read_tensor: Callable[[], Tensor]) -> None:
        address, _, name = key.partition("/")
        parameter = self.strategy.parameters.get(address)
        if parameter is None:  # Another stage of the pipeline has it.
            return
        tensor = read_tensor()
        tensor = distribute_like(tensor, parameter) if tensor.shape == parameter.shape else tensor.to(parameter.device)
        self.optimizers_by_parameter[parameter].state[parameter][name] = tensor.clone()  # This releases the mapping.

    def _check_weights_finite(self, step: int) -> None:
        shards = [get_local_shard(tensor) for tensor in self.strategy.parameters.values()]
        total = sum((shard.sum() for shard in shards), torch.zeros((), device=self.strategy.device))
        if not all_reduce_tensor(total).isfinite():
            raise DivergenceError(describe_divergence(step, "the weights are"))

    def _save_checkpoint(self, state: TrainerState) -> None:
        tensors = {f"last/{address}": tensor for address, tensor in self.best_weights.tensors.items()}
        tensors |= {f"best/{address}": self.best_weights.tensors[address] for address in self.best_weights.shards}
        for address, parameter in self.strategy.parameters.items():
            if optimizer := self.optimizers_by_parameter.get(parameter):
                for name, value in optimizer.state.get(parameter, {}).items():
                    tensors[f"optimizer/{address}/{name}"] = value

        def read_local_tensor(key: str) -> Tensor:
            section, _, address = key.partition("/")
            return self.best_weights.get_tensor(address) if section == "best" else tensors[key]

        stream = self.strategy.gather_stream(TensorStream(tensors, read_local_tensor))
        if get_rank() != 0:
            stream.discard_tensors()
            return
        with self.directory.write_checkpoint(state.step) as checkpoint_path:
            stream.write_file(checkpoint_path / SAFETENSORS_WEIGHTS)
            write_json(checkpoint_path / PROGRESS_FILE, asdict(state))

    def _save_model(self) -> None:
        model_stream, trainer_stream = self._stream_best_weights()
        if get_rank() != 0:
            model_stream.discard_tensors()
            trainer_stream.discard_tensors()
            return
        with self.directory.write_model() as model_path:
            save_as(self.module.model, model_path, model_stream.write_file, self.transforms)
            if trainer_stream.layout:
                trainer_stream.write_file(model_path / TRAINER_FILE)

    def _stream_best_weights(self) -> tuple[TensorStream, TensorStream]:
        """Return the tensors of the saved model, and those of the saved trainer."""
        trainer_tensors = self.module.get_trainer_tensors()
        tensors = self.module.model.tensors() | self.module.get_adapter_tensors()
        tensors |= {TRAINER_PREFIX + name: tensor for name, tensor in trainer_tensors.items()}

        def read_local_tensor(address: str) -> Tensor:
            return self.best_weights.get_tensor(address) if address in self.best_weights.shards else tensors[address]

        local_stream = TensorStream(self.strategy.select_local_tensors(tensors), read_local_tensor)
        read_tensor = self.strategy.gather_stream(local_stream).read
        trainer_stream = TensorStream(trainer_tensors, lambda name: read_tensor(TRAINER_PREFIX + name))
        return stream_saved_model(self.module, read_tensor), trainer_stream
