"""Collects the inputs of a model's layers, for calibrating quantization and pruning."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from zoo.interfaces.training import Batch
from zoo.model.transformer import Transformer

HEAD_CHUNK_TOKENS = 128  # limits the memory of the logits


def collect_layer_inputs(
    model: Transformer,
    batches: Iterable[Batch],
    layers: Mapping[str, nn.Module],
    observe_input: Callable[[str, Tensor], None],
) -> None:
    """Run `batches` through `model`, and call `observe_input(address, x)` with each input of `layers`.

    `x` is float32 `[tokens, features]`. The head runs only if `model.head.out` is among `layers`.
    """

    def forward_pre_hook(address: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
        observe_input(address, inputs[0].flatten(0, -2).float())

    observes_head = model.head.out in layers.values()
    with ExitStack() as hooks, model.evaluation_mode():
        for address, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(forward_pre_hook, address)))
        for batch in batches:
            hidden_states = model.compute_hidden_states(**batch.inputs)
            if observes_head:
                for chunk in hidden_states[batch.scored].split(HEAD_CHUNK_TOKENS):
                    model.head(chunk[None])
