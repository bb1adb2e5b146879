"""Checks that a module gives the same result in each of the ways in which the library can execute it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo.acceleration.python_call import graph_break
from zoo.acceleration.recorder import depends_on_values
from zoo.interfaces.modules import Part, Position
from zoo.model.block_wrapping import find_layer_dependencies, wrap_block_forwards
from zoo.pretrained.model import Model
from zoo.quantization.packed import Packed
from zoo.testing.assertions import assert_close, assert_true
from zoo.testing.model_inputs import SOURCE_IDS, compute_logits, compute_training_loss, sample_token_ids
from zoo.testing.module_state import register_forward_hooks
from zoo.testing.part_under_test import PartUnderTest
from zoo.testing.probes import PartlyCorrectDrafter

PROMPT_IDS = [17, 4, 88]
# The relative error that 8-bit weights and activations may cause in one block's output, for the median token.
MAX_QUANTIZATION_ERROR = 0.3


def gives_the_same_gradients_under_checkpointing(part: PartUnderTest) -> None:
    """Recomputing each block during the backward pass gives the gradients of a plain backward pass."""
    model = part.build_model().train()
    token_ids = sample_token_ids(2, 7)
    message = (
        "With checkpoint_activations, which runs each block again in the backward pass, the gradient of {} differs. "
        "Pass tensors between layers with ctx.set_shared, and draw random numbers only from torch's global generator."
    )
    with torch.random.fork_rng(devices=[]):
        expected_gradients = _compute_gradients(model, token_ids)
    dependencies = find_layer_dependencies(model)
    with wrap_block_forwards(model, lambda forward: partial(checkpoint, forward, use_reentrant=False), dependencies):
        gradients = _compute_gradients(model, token_ids)
    for address, expected in reversed(expected_gradients.items()):
        scale = expected.abs().max().clamp(min=1e-3)
        assert_close(gradients[address] / scale, expected / scale, message.format(address))


@torch.no_grad()
def keeps_its_graph_capture_promise(part: PartUnderTest) -> None:
    """A part that declares `supports_graph_capture` runs the same operators whatever its tensors' values are."""
    model = part.build_model()
    instances = part.find_instances(model)
    for address, module in model.get_parts().items():
        for name in _list_forward_methods(module):
            method = getattr(module, name)
            if module.supports_graph_capture and address in instances:
                method = partial(_call_and_reject_value_dependence, address, method)
            vars(module)[name] = graph_break(method)  # The calling part is not responsible for this one.
    for length in (1, 3):
        compute_logits(model, sample_token_ids(2, length))


def gives_the_same_text_under_speculation(part: PartUnderTest) -> None:
    """Speculative decoding, with accepted and rejected draft tokens, gives the log-probabilities of plain decoding."""
    options: dict[str, Any] = {"max_new_tokens": 12, "logprobs": 0, "ignore_end": True, "temperature": 0}
    prompt_ids = SOURCE_IDS if part.model.encoder else PROMPT_IDS
    expected = part.model.generate(prompt_ids, draft=False, **options)
    actual = part.model.generate(prompt_ids, draft=PartlyCorrectDrafter(expected.token_ids), **options)
    assert_close(
        torch.tensor([entry.logprob for entry in actual.logprobs]),
        torch.tensor([entry.logprob for entry in expected.logprobs]),
        "Speculative decoding differs from plain decoding. It must handle any number of new tokens in a forward "
        "pass, and keep all history in ctx, which is rolled back when draft tokens are rejected.",
    )


@torch.no_grad()
def works_after_quantization(part: PartUnderTest) -> None:
    """With 8-bit linear layers, each block's output stays close to its output in the float model."""
    model = part.build_model()
    token_ids = sample_token_ids(2, 7)
    float_outputs: list[Tensor] = []

    def record_output(block: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        float_outputs.append(output.clone())

    def compare_output(block: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        expected = float_outputs.pop(0)
        error = ((output - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).median()
        assert_true(
            error < MAX_QUANTIZATION_ERROR,
            f"With 8-bit weights, a block's output has the relative error {error:.2f}. Call each linear layer, or read "
            "its `weight` in `forward`: quantization removes that from `parameters()`.",
        )
        return expected  # Rounding errors then do not accumulate over the layers.

    with register_forward_hooks(model.get_blocks(), record_output):
        compute_logits(model, token_ids)
    for address, layer in model.linear_layers().items():
        model.set_weight(f"{address}.weight", Packed.nearest(layer.weight, 8))
    with register_forward_hooks(model.get_blocks(), compare_output):
        compute_logits(model, token_ids)


def _compute_gradients(model: Model, token_ids: Tensor) -> dict[str, Tensor]:
    parameters = {address: tensor for address, tensor in model.tensors().items() if tensor.requires_grad}
    loss = compute_training_loss(model, token_ids)
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, gradients, strict=True))


def _list_forward_methods(module: Part) -> list[str]:
    return ["embed", "rotate", "bias"] if isinstance(module, Position) else ["forward"]


def _call_and_reject_value_dependence(address: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outputs = []
    assert_true(
        not depends_on_values(lambda: outputs.append(method(*args, **kwargs))),
        f"{address} declares supports_graph_capture, but the operators that it runs depend on tensor values. Look for "
        "an `if` on a tensor, .item(), .tolist(), nonzero or a boolean index, or remove the declaration.",
    )
    return outputs[0]
