"""The progress of a run, and the weights of its best validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zoo.training.parallel import distribute_like, get_local_shard, wrap_local_shard


@dataclass
class TrainerState:
    """The counters of a run. Its fields are the keys of a checkpoint's `progress.json`."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in steps, without validation and saving
    best_step: int = 0
    best_loss: float | None = None  # `val_loss` at `best_step`
    best_metric: float | None = None  # the trainer's validation metric at `best_step`
    since_best: int = 0  # validations since `best_step`
    diagnostics: dict[str, str] = field(default_factory=dict)


class BestWeights:
    """A copy in host memory of this process's part of `tensors`. It is empty while the current values are the best."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.shards: dict[str, Tensor] = {}

    def copy_current(self) -> None:
        """Record the current values as the best, before a step changes them."""
        self.shards = {address: _copy_shard_to_host(tensor) for address, tensor in self.tensors.items()}

    def discard_copy(self) -> None:
        """Discard the copy, because the current values are now the best."""
        self.shards = {}

    def load_tensor(self, address: str, full_tensor: Tensor) -> None:
        """Record this process's part of `full_tensor` as the best value at `address`."""
        self.shards[address] = _copy_shard_to_host(distribute_like(full_tensor, self.tensors[address]))

    def get_tensor(self, address: str) -> Tensor:
        """Return the best value at `address`, sharded as the current value is."""
        if address not in self.shards:
            return self.tensors[address]
        return wrap_local_shard(self.shards[address], self.tensors[address])

    @torch.no_grad()
    def restore_best(self) -> None:
        """Overwrite the current values with the best ones."""
        for address, shard in self.shards.items():
            get_local_shard(self.tensors[address]).copy_(shard)
        self.discard_copy()


def _copy_shard_to_host(tensor: Tensor) -> Tensor:
    return get_local_shard(tensor).to("cpu", copy=True)
