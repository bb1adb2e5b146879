"""How the work of a step is divided over processes. The training loop sees only the `Strategy` interface."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from zoo.interfaces.training import Batch
from zoo.training.parallel import (
    all_reduce_tensor,
    gather_full_tensor,
    get_process_group,
    get_rank,
    get_world_size,
)
from zoo.training.tensor_stream import TensorStream
from zoo.training.training_module import TrainingModule


class Strategy:
    """Trains in a single process. Subclasses divide the batch, the model or both."""

    divides_batch = True
    """Whether each process receives different rows of a batch."""

    shards_model = False
    """Whether each process holds only some of the model's weights."""

    def __init__(self, module: TrainingModule) -> None:
        self.module = module
        self.device = module.model.device
        self.parameters: dict[str, Any] = {}
        """The parameters that this process updates, by address. `prepare_module` sets them."""
        self.trained_addresses = list(module.get_trained_parameters())
        """The addresses of the parameters that any process updates."""

    @contextmanager
    def prepare_module(self) -> Iterator[None]:
        """Prepare `module` for training. Optimizers must be created inside this context."""
        with self.module.attach_to_model():
            self._distribute_module()
            self.parameters = self.select_local_tensors(self.module.get_trained_parameters())
            yield

    def compute_gradients(self, batch: Batch, term_count: Tensor) -> Tensor:
        """Accumulate the gradients of the loss of `batch` divided by `term_count`, without a host synchronization.

        Returns:
            That loss, followed by the squared gradient norm at each of `trained_addresses`. It is equal in all
            processes.
        """
        loss = self._run_backward(batch, term_count)
        return all_reduce_tensor(torch.cat([loss.reshape(1), self._compute_squared_norms()]))

    def compute_validation_sums(self, batches: Sequence[Batch]) -> Tensor:
        """Return `TrainingModule.compute_validation_sums` summed over all of `batches`."""
        sums = torch.zeros(2, dtype=torch.float32, device=self.device)
        for batch in batches[get_rank() :: get_world_size()]:
            sums += self.module.compute_validation_sums(self.move_to_device(batch))
        return all_reduce_tensor(sums)

    def select_local_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return those of the module's `tensors` of which this process holds values."""
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}

    def gather_stream(self, local_stream: TensorStream) -> TensorStream:
        """Return the whole tensors of which each process passes its part. All processes must read them together."""
        return TensorStream(local_stream.layout, lambda name: gather_full_tensor(local_stream.read(name).detach()))

    def gather_tensors(self, tensors: Mapping[str, Tensor]) -> TensorStream:
        """Return the whole values of the module's `tensors`, as `gather_stream` does."""
        return self.gather_stream(TensorStream(self.select_local_tensors(tensors), tensors.__getitem__))

    def copy_weights_to_original(self) -> None:
        """Give the trained weights to the module that this strategy was created with."""

    def move_to_device(self, batch: Batch) -> Batch:
        """Return `batch` on the model's device."""
        return batch.map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True))

    def _distribute_module(self) -> None:
        """Wrap or shard `module`, which is already attached to its model."""

    def _run_backward(self, batch: Batch, term_count: Tensor) -> Tensor:
        """Run the forward and backward passes, and return this process's summand of the loss."""
        replica_count = get_world_size() if self.divides_batch else 1
        local_batch = batch.map_tensors(itemgetter(slice(get_rank() % replica_count, None, replica_count)))
        row_count = len(local_batch.ids)
        micro_batch_size = self.module.options.micro_batch_size or 1

        total_loss = torch.zeros((), dtype=torch.float32, device=self.device)
        for start in range(0, row_count, micro_batch_size):
            stop = start + micro_batch_size
            with self._defer_gradient_reduction() if stop < row_count else nullcontext():
                loss = self._run_forward(local_batch.map_tensors(itemgetter(slice(start, stop)))) / term_count
                (loss * replica_count).backward()  # torch averages the gradients of the replicas.
            total_loss += loss.detach()
        return total_loss * (replica_count / get_world_size())

    def _run_forward(self, micro_batch: Batch) -> Tensor:
        return self.module(micro_batch)

    def _defer_gradient_reduction(self) -> AbstractContextManager[Any]:
        """Return the context for every micro-batch of a step but the last."""
        return nullcontext()

    def _compute_squared_norms(self) -> Tensor:
        """Return this process's summand of the squared gradient norm at each of `trained_addresses`."""
        zero = torch.zeros(1, dtype=torch.float32, device=self.device)
        gradients = [self._get_counted_gradient(address) for address in self.trained_addresses]
        norms = torch._foreach_norm([zero if gradient is None else gradient for gradient in gradients])
        return torch.stack(norms).square()

    def _get_counted_gradient(self, address: str) -> Tensor | None:
        """Return the gradient elements that this process counts. Over all processes, each is counted once."""
        return self.parameters[address].grad if get_rank() == 0 else None


class DataParallelStrategy(Strategy):
    """Each process has the whole model and some rows of the batch."""

    def _distribute_module(self) -> None:
        self.replica = torch.nn.parallel.DistributedDataParallel(
            self.module, find_unused_parameters=True, process_group=get_process_group(self.device)
        )

    def _run_forward(self, micro_batch: Batch) -> Tensor:
        return self.replica(micro_batch)

    def _defer_gradient_reduction(self) -> AbstractContextManager[Any]:
        return self.replica.no_sync()
