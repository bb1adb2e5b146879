"""One run of a study: an arm trained with one seed and learning rate, and then measured."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from zoo.ablation.study import Arm
from zoo.data.batches import PackedDataset
from zoo.errors import ZooError
from zoo.evaluation.losses import compute_total_loss
from zoo.filesystem import read_json, write_atomically, write_json
from zoo.interfaces.training import Batch
from zoo.model.chunked_loss import iterate_logit_chunks
from zoo.pretrained.loading import build, load, outline
from zoo.pretrained.model import Model
from zoo.registry.registry import Registry
from zoo.training.loop import DivergenceError
from zoo.training.setup import Dataset, prepare_training
from zoo.training.train import train

RESULT_FILE = "result.json"
MAX_KEPT_WEIGHT_BYTES = 50e6  # A study of larger models would fill the disk.
FROM_SCRATCH_EVALUATION_TOKENS = 2**17
PRETRAINED_EVALUATION_TOKENS = 2**13
TOKENS_PER_BATCH = 2048
LENGTH_EXTRAPOLATION_FACTOR = 4


@dataclass(frozen=True)
class Run:
    """Everything that a worker process needs to carry out one run."""

    arm: Arm
    options: dict[str, Any]  # For `train`, including the seed.
    data: Any
    val_data: Any
    directory: Path
    registry: Registry

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULT_FILE).is_file()

    def read_result(self) -> dict[str, Any]:
        return read_json(self.directory / RESULT_FILE)

    def train_and_measure(self, device: str) -> None:
        """Train, or resume, and write the result. A diverged run has a result too."""
        model = load_arm_model(self.arm, self.registry, self.options["seed"], device)
        tables = [model.variant.training, self.options]
        setup = prepare_training(model, self.data, self.val_data, tables, run_directory=self.directory)
        block_size = setup.options.block_size
        assert block_size is not None
        token_count = FROM_SCRATCH_EVALUATION_TOKENS if setup.scratch else PRETRAINED_EVALUATION_TOKENS
        batches = list(setup.validation_dataset.iterate_batches(token_count, max(TOKENS_PER_BATCH // block_size, 1)))

        result: dict[str, Any] = {
            "at_once": None if setup.scratch else _compute_mean_loss(model, batches),
            "diverged": None,
            "tokens_per_byte": _count_tokens_per_byte(model, batches),
        }
        try:
            train(model, self.data, self.directory, val_data=self.val_data, resume=True, **self.options)
        except DivergenceError as error:
            result["diverged"] = str(error).split(". ")[0]
        else:
            result["loss"] = _compute_mean_loss(model, batches)
            result["bits_per_byte"] = result["loss"] / math.log(2) * result["tokens_per_byte"]
            result["by_position"] = _compute_loss_by_context(
                model, setup.validation_dataset, block_size, token_count // 4
            )
        with write_atomically(self.directory / RESULT_FILE, overwrite=True) as temporary_path:
            write_json(temporary_path, result)
        self._delete_large_files()

    def _delete_large_files(self) -> None:
        shutil.rmtree(self.directory / "checkpoints", ignore_errors=True)
        for weights_file in self.directory.glob("*.safetensors"):
            if weights_file.stat().st_size > MAX_KEPT_WEIGHT_BYTES:
                weights_file.unlink()


def load_arm_model(arm: Arm, registry: Registry, seed: int = 0, device: str = "cpu") -> Model:
    """Return the arm's model, with pretrained weights if it has them and does not train from scratch."""
    has_weights = outline(arm.model, registry=registry, **arm.overrides).variant.weights
    create_model = load if has_weights and not arm.training.get("from_scratch") else build
    return create_model(arm.model, seed=seed, device=device, registry=registry, **arm.overrides)


def _compute_mean_loss(model: Model, batches: list[Batch]) -> float:
    total_loss, token_count = compute_total_loss(model, batches)
    if token_count == 0:
        raise ZooError("a study compares next-token losses, and this trainer's rows have no scored token.")
    return total_loss / token_count


def _count_tokens_per_byte(model: Model, batches: list[Batch]) -> float:
    token_bytes = model.tokenizer.token_bytes()
    token_ids = [token_id for batch in batches for token_id in batch.targets[batch.scored].tolist()]
    return len(token_ids) / max(sum(len(token_bytes[token_id]) for token_id in token_ids), 1)


def _compute_loss_by_context(
    model: Model, dataset: Dataset, block_size: int, token_count: int
) -> list[tuple[int, float]]:
    """Return (context length, mean loss) for each power of two, past the trained length if the positions allow."""
    if not isinstance(dataset, PackedDataset) or dataset.example_lengths is not None:
        return []  # Only running text has long contexts.
    split = dataset.split
    length = LENGTH_EXTRAPOLATION_FACTOR * block_size
    try:
        losses, counts = _sum_losses_by_position(model, PackedDataset(split, length), length, token_count)
    except ZooError:  # Learned positions end at the context length.
        length = min(length, model.variant["context_length"])
        losses, counts = _sum_losses_by_position(model, PackedDataset(split, length), length, token_count)

    ends = sorted({min(2**power, length) for power in range(1, length.bit_length() + 1)})
    return [
        (end, float(losses[start:end].sum() / counts[start:end].sum()))
        for start, end in zip([0, *ends], ends, strict=False)
        if counts[start:end].any()
    ]


def _sum_losses_by_position(
    model: Model, dataset: PackedDataset, length: int, token_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    losses = torch.zeros(length)
    counts = torch.zeros(length)
    with model.evaluation_mode():
        for batch in dataset.iterate_batches(token_count, 1):
            targets = batch.targets[0].to(model.device)
            hidden_states = model.compute_hidden_states(batch.ids.to(model.device))[0]
            for logits, rows in iterate_logit_chunks(model, hidden_states):
                losses[rows][: len(logits)] += F.cross_entropy(logits, targets[rows], reduction="none").cpu()
            counts[: len(targets)] += batch.scored[0]
    return losses, counts
