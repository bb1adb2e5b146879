"""Strategies in which each process holds only a part of the weights, gradients and optimizer state."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from zoo.errors import ZooError
from zoo.hardware import release_free_heap_pages
from zoo.interfaces.modules import Part
from zoo.interfaces.training import Batch
from zoo.training.model_source import ModelSource
from zoo.training.parallel import (
    all_reduce_tensor,
    get_local_shard,
    get_process_group,
    get_rank,
    get_world_size,
    is_distributed,
)
from zoo.training.strategies import Strategy
from zoo.training.training_module import TrainingModule

TENSOR_PARALLEL_STYLES: dict[str, Any] = {
    "outputs": ColwiseParallel,
    "inputs": RowwiseParallel,
    "outputs, joined": lambda: ColwiseParallel(output_layouts=Replicate()),
    "inputs, cut": lambda: RowwiseParallel(input_layouts=Replicate()),
}


class ShardingStrategy(Strategy):
    """Loads and shards the model one block at a time.

    A model that the caller passed must stay usable, so then a copy of its modules is sharded instead.
    """

    shards_model = True

    def __init__(self, module: TrainingModule, source: ModelSource) -> None:
        if module.adapted_addresses and not self.divides_batch:
            raise ZooError(f'lora=True requires parallel="ddp" or "fsdp", got parallel="{module.options.parallel}".')
        self._check_module(module)
        super().__init__(module if source.is_disposable else _copy_modules(module))
        self.original_module = module
        self.source = source

    @cached_property
    def mesh(self) -> DeviceMesh:
        """All processes, in one dimension."""
        return DeviceMesh.from_group(get_process_group(self.device), self.device.type)

    def compute_validation_sums(self, batches: Sequence[Batch]) -> Tensor:
        """Every process takes part in every batch."""
        sums = [self.module.compute_validation_sums(self.move_to_device(batch)) for batch in batches]
        return torch.stack(sums).sum(0)

    @torch.no_grad()
    def copy_weights_to_original(self) -> None:
        stream = self.gather_tensors(self.module.get_mutable_tensors())
        for address, tensor in self.original_module.get_mutable_tensors().items():
            tensor.copy_(stream.read(address))

    def _check_module(self, module: TrainingModule) -> None:
        """Raise `ZooError` if this strategy cannot train `module`."""

    def _distribute_module(self) -> None:
        for index, block in enumerate(self.module.model.get_blocks()):
            self.source.load_block(block, self.device)
            whole_parameters = set(block.parameters())
            self._shard_block(index, block)
            if self.source.is_disposable:
                # The load plan still refers to the parameters that have been replaced.
                for parameter in whole_parameters - set(block.parameters()):
                    parameter.data = parameter.new_empty(0)
            release_free_heap_pages()

    def _shard_block(self, index: int, block: nn.Module) -> None:
        """Replace the parameters of `block`, which is at `index` among the model's blocks, by this process's part."""
        raise NotImplementedError

    def _get_counted_gradient(self, address: str) -> Tensor | None:
        parameter = self.parameters[address]
        if parameter.grad is None or not is_distributed(parameter):
            return super()._get_counted_gradient(address)
        if parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        is_replicated = parameter.placements[0].is_replicate()
        return None if is_replicated and get_rank() != 0 else get_local_shard(parameter.grad)


class FSDPStrategy(ShardingStrategy):
    """Each process has a shard of every parameter and some rows of the batch. A block is gathered while it runs."""

    def compute_validation_sums(self, batches: Sequence[Batch]) -> Tensor:
        sums = torch.zeros(2, dtype=torch.float32, device=self.device)
        for start in range(0, len(batches), get_world_size()):
            # A process that has no batch left must still take part in gathering the weights.
            index = start + get_rank()
            batch_sums = self.module.compute_validation_sums(self.move_to_device(batches[min(index, len(batches) - 1)]))
            if index < len(batches):
                sums += batch_sums
        self.root.reshard()
        return all_reduce_tensor(sums)

    def _check_module(self, module: TrainingModule) -> None:
        for name, parameter in module.named_parameters():
            if parameter.ndim == 0:
                raise ZooError(f'parallel="fsdp" cannot shard {name}, which has no dimensions. Give it the shape [1].')

    def _distribute_module(self) -> None:
        super()._distribute_module()
        # All parameters outside the blocks form one group, which keeps a tied head tied.
        self.root: Any = fully_shard(self.module, mesh=self.mesh)
        self.root.set_reduce_scatter_unused_params(True)  # An expert may receive tokens in only some processes.
        register_fsdp_forward_method(self.module, "compute_validation_sums")

    def _shard_block(self, index: int, block: nn.Module) -> None:
        fully_shard(block, mesh=self.mesh)
        if self.device.type == "cpu":
            block.register_forward_hook(lambda *_: release_free_heap_pages())
            trained_parameters = [parameter for parameter in block.parameters() if parameter.requires_grad]
            if trained_parameters:
                trained_parameters[0].register_post_accumulate_grad_hook(lambda _: release_free_heap_pages())


class TensorParallelStrategy(ShardingStrategy):
    """Each process has a slice of the linear layers that parts name in `splits`, and all rows of the batch."""

    divides_batch = False

    def _distribute_module(self) -> None:
        super()._distribute_module()
        block_modules = {module for block in self.module.model.get_blocks() for module in block.modules()}
        for part in self.module.model.get_parts().values():
            if part not in block_modules:
                self._shard_part(part)

    def _shard_block(self, index: int, block: nn.Module) -> None:
        for module in list(block.modules()):
            if isinstance(module, Part):
                self._shard_part(module)

    def _shard_part(self, part: Part) -> None:
        """Apply the plan of `part`, unless one of its layers does not divide evenly over the processes."""
        plan = part.splits()
        for name, style in plan.items():
            sharded_dimension = 1 if style.startswith("inputs") else 0
            if part.get_parameter(f"{name}.weight").shape[sharded_dimension] % get_world_size():
                return
        if plan:
            parallelize_module(part, self.mesh, {name: TENSOR_PARALLEL_STYLES[style]() for name, style in plan.items()})


def _copy_modules(module: TrainingModule) -> TrainingModule:
    """Return a copy of `module` whose parameters share their memory with those of `module`."""
    shared_parameters = {
        id(parameter): nn.Parameter(parameter.data, parameter.requires_grad) for parameter in module.parameters()
    }
    return copy.deepcopy(module, shared_parameters)
