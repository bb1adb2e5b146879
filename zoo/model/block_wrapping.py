"""Wraps the blocks for activation checkpointing or compilation, and finds what ties layers together."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.model.context import Context
from zoo.model.transformer import Transformer

type BlockForward = Callable[[Tensor, Context], Tensor]


@dataclass(frozen=True)
class LayerDependencies:
    """What layers exchange besides the residual stream."""

    shared_names: list[str]  # passed to `ctx.set_shared`
    kv_source_layers: list[int]  # passed to `ctx.attend` as `kv_layer`


def find_layer_dependencies(model: Transformer) -> LayerDependencies:
    """Run a two-token forward pass and return what its layers exchanged. Call it before the model is sharded."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    shared_names: list[str] = []
    kv_source_layers: list[int] = []
    with model.evaluation_mode():
        encoded = None
        for backbone in model.get_backbones():
            ctx = model.context(ids, causal=backbone is model.decoder)
            if encoded is not None:
                ctx.encoded = encoded
                ctx.encoded_real = torch.ones_like(ids, dtype=torch.bool)
            encoded = backbone(model.embedding(ids), ctx)
            names, layers = ctx.list_layer_dependencies()
            shared_names += names
            kv_source_layers += layers
    return LayerDependencies(shared_names, kv_source_layers)


def validate_pipeline_support(model: Transformer, dependencies: LayerDependencies) -> None:
    """Raise `ZooError` unless the decoder can be cut into stages that pass on only the residual stream."""
    if not model.decoder.stack.is_sequential:
        stack_name = model.variant["stack"].name
        raise ZooError(f'parallel="pipeline" requires a stack that runs each block once in order, got "{stack_name}".')
    if dependencies.shared_names:
        raise ZooError(
            'parallel="pipeline" cannot pass shared tensors between stages, '
            f'and a part calls ctx.set_shared("{dependencies.shared_names[0]}").'
        )
    if dependencies.kv_source_layers:
        raise ZooError(
            'parallel="pipeline" cannot pass keys and values between stages, '
            f"and a part reads kv_layer={dependencies.kv_source_layers[0]}."
        )


@contextmanager
def wrap_block_forwards(
    model: Transformer, wrap: Callable[[BlockForward], BlockForward], dependencies: LayerDependencies
) -> Iterator[None]:
    """Replace each block's `forward` with `wrap(forward)` inside the context.

    The function that `wrap` receives may be called again with the same arguments at any later time, and computes the
    same result. `partial(checkpoint, forward, use_reentrant=False)` is therefore a valid wrapper. Only the layers in
    `dependencies.kv_source_layers` keep their keys and values alive until the end of the pass.
    """
    with ExitStack() as cleanup:
        for backbone in model.get_backbones():
            cleanup.callback(setattr, backbone, "kv_source_layers", backbone.kv_source_layers)
            backbone.kv_source_layers = tuple(dependencies.kv_source_layers)
        for block in model.get_blocks():
            attributes = vars(block)
            if "forward" in attributes:
                cleanup.callback(attributes.update, forward=attributes["forward"])
            else:
                cleanup.callback(attributes.pop, "forward")
            attributes["forward"] = wrap(partial(_run_from_start, block.forward))
        yield


def _run_from_start(forward: BlockForward, x: Tensor, ctx: Context) -> Tensor:
    ctx.rewind_block()
    return forward(x, ctx)
