"""Pipeline parallelism: each process has a contiguous range of the blocks, and micro-batches flow through them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from zoo.errors import ZooError
from zoo.interfaces.training import Batch
from zoo.model.addresses import parse_layer_address
from zoo.model.block_wrapping import validate_pipeline_support
from zoo.model.context import Context
from zoo.training.forward_patches import Forward, override_attribute
from zoo.training.padding import pad_batch
from zoo.training.parallel import all_reduce_tensor, get_process_group, get_rank, get_world_size
from zoo.training.sharding import ShardingStrategy
from zoo.training.tensor_stream import TensorStream
from zoo.training.training_module import TrainingModule


class StageModule(nn.Module):
    """One process's layers. It passes on the residual stream, and each row's auxiliary loss so far."""

    def __init__(self, module: TrainingModule, layers: range) -> None:
        super().__init__()
        self.module = module
        self.layers = layers

    def forward(self, *received: Tensor, ids: Tensor, targets: Tensor, documents: Tensor) -> tuple[Tensor, ...]:
        model = self.module.model
        trainer = self.module.trainer
        batch = Batch(ids, targets, documents)
        row_count = len(ids)
        ctx = model.context(ids, documents=documents)
        with self.module.use_precision():
            x, row_losses = received or (model.embedding(ids), torch.zeros(row_count, device=ids.device))
            x = model.decoder(x, ctx, self.layers)
            auxiliary_loss = sum(ctx.losses) * trainer.count_loss_terms(batch)
            # The product with zero keeps `row_losses` in the autograd graph when no part adds a loss.
            row_losses = row_losses + 0 * x[:, 0, 0] + auxiliary_loss / row_count
            if self.layers.stop < len(model.decoder.blocks):
                return x.float(), row_losses
            return (row_losses + trainer.loss(model, x, batch) / row_count,)


class PipelineStrategy(ShardingStrategy):
    """Every process has the parameters outside the blocks. Their gradients are summed, which keeps a head tied."""

    divides_batch = False

    def compute_validation_sums(self, batches: Sequence[Batch]) -> Tensor:
        """Every process runs the whole forward pass, in which each block's owner broadcasts its output."""
        with ExitStack() as stack:
            for index, block in enumerate(self.module.model.get_blocks()):
                forward = self._broadcast_output(block.forward, self._get_owner_rank(index))
                stack.enter_context(override_attribute(block, "forward", forward))
            return super().compute_validation_sums(batches)

    def gather_stream(self, local_stream: TensorStream) -> TensorStream:
        local_layout = {name: torch.empty_like(tensor, device="meta") for name, tensor in local_stream.layout.items()}
        layouts: list[Any] = [None] * get_world_size()
        dist.all_gather_object(layouts, local_layout, group=get_process_group("cpu"))
        owner_ranks = {name: rank for rank, layout in enumerate(layouts) for name in layout}
        layout = {name: layouts[rank][name] for name, rank in owner_ranks.items()}

        def broadcast_tensor(name: str) -> Tensor:
            if owner_ranks[name] == get_rank():
                tensor = local_stream.read(name).detach().to(self.device).contiguous()
            else:
                tensor = torch.empty(layout[name].shape, dtype=layout[name].dtype, device=self.device)
            dist.broadcast(tensor, owner_ranks[name], group=get_process_group(self.device))
            return tensor

        return TensorStream(layout, broadcast_tensor)

    def _check_module(self, module: TrainingModule) -> None:
        model = module.model
        layer_count = len(model.decoder.blocks)
        if model.encoder is not None:
            raise ZooError(
                f'parallel="pipeline" requires a decoder-only model, but {model.variant.name} has an encoder.'
            )
        if layer_count < get_world_size():
            raise ZooError(
                f'parallel="pipeline" requires n_layers >= world_size, got n_layers={layer_count} and '
                f"world_size={get_world_size()}."
            )
        validate_pipeline_support(model, module.layer_dependencies)
        for method_name in ("forward", "encode_row"):
            if module.trainer.overrides_method(method_name):
                raise ZooError(
                    f'parallel="pipeline" does not support the trainer {type(module.trainer).__name__}, which '
                    f'overrides {method_name}. Use parallel="fsdp".'
                )

    def _distribute_module(self) -> None:
        super()._distribute_module()
        stage_module = StageModule(self.module, self._get_stage_layers(get_rank()))
        group = get_process_group(self.device)
        stage = PipelineStage(stage_module, get_rank(), get_world_size(), self.device, group=group)
        self.schedule = ScheduleGPipe(stage, self._count_micro_batches(), self._normalize_loss, scale_grads=False)

    def _shard_block(self, index: int, block: nn.Module) -> None:
        if self._get_owner_rank(index) != get_rank():
            block.to("meta")

    def _run_backward(self, batch: Batch, term_count: Tensor) -> Tensor:
        self.term_count = term_count
        batch = pad_batch(batch, self.module.options.block_size or 1)  # The stages' buffers have fixed shapes.
        documents = torch.zeros_like(batch.ids) if batch.documents is None else batch.documents
        inputs: dict[str, Any] = {"ids": batch.ids, "targets": batch.targets, "documents": documents}
        losses: list[Tensor] = []  # Only the last stage computes them.
        self.schedule.step(target=batch.targets, losses=losses, return_outputs=False, **inputs)

        for address, parameter in self.parameters.items():
            if parse_layer_address(address) is None:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                all_reduce_tensor(parameter.grad)
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self.device))

    def _get_counted_gradient(self, address: str) -> Tensor | None:
        if parse_layer_address(address) is None:
            return super()._get_counted_gradient(address)
        return self.parameters[address].grad if address in self.parameters else None

    def _normalize_loss(self, outputs: tuple[Tensor], targets: Tensor) -> Tensor:
        return outputs[0].sum() / self.term_count

    def _broadcast_output(self, forward: Forward, owner_rank: int) -> Forward:
        def run_on_owner(x: Tensor, ctx: Context) -> Tensor:
            output = forward(x, ctx) if owner_rank == get_rank() else x.clone()
            output = output.float().contiguous()
            dist.broadcast(output, owner_rank, group=get_process_group(self.device))
            return output

        return run_on_owner

    def _get_stage_layers(self, rank: int) -> range:
        layer_count = len(self.module.model.decoder.blocks)
        return range(layer_count * rank // get_world_size(), layer_count * (rank + 1) // get_world_size())

    def _get_owner_rank(self, layer_index: int) -> int:
        return next(rank for rank in range(get_world_size()) if layer_index in self._get_stage_layers(rank))

    def _count_micro_batches(self) -> int:
        """Return the smallest divisor of the batch size that fills the pipeline and obeys `micro_batch_size`."""
        options = self.module.options
        batch_size = options.batch_size or 1
        minimum_count = max(get_world_size(), math.ceil(batch_size / (options.micro_batch_size or 1)))
        return next((count for count in range(minimum_count, batch_size) if batch_size % count == 0), batch_size)
