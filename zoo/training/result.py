"""What `zoo.train` and `zoo.distill` return."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from zoo.interfaces.training import Trainer
from zoo.pretrained.model import Model


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of a run."""

    val_loss: float | None
    """The next-token validation loss at `best_step`, or None if the trainer's rows have no scored token."""

    val_metric: float | None
    """The trainer's validation metric at `best_step`, or None if it defines none."""

    best_step: int
    """The step with the lowest `val_metric`, or the last step if the trainer defines no metric."""

    steps: int
    """The number of steps that were run."""

    tokens_per_second: float
    """The training throughput, without validation and saving."""

    diagnostics: list[str]
    """A message for each problem that was detected, such as overfitting."""

    sample: str
    """Text that the model generated at `best_step`. It is empty if the model was sharded."""

    history: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""

    _load_modules: Callable[[], tuple[Model, Trainer]] = field(repr=False)

    @property
    def model(self) -> Model:
        """The model with the weights of `best_step`.

        If it was named instead of passed, and trained in shards, the first access loads it from the run directory.
        """
        return self._modules[0]

    @property
    def trainer(self) -> Trainer:
        """The trainer, in evaluation mode, with its own parameters as of `best_step`."""
        return self._modules[1]

    @cached_property
    def _modules(self) -> tuple[Model, Trainer]:
        return self._load_modules()
