"""Temporary changes to how modules run while they are trained. None of them changes a parameter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

type Forward = Callable[..., Tensor]

VOCABULARY_ALIGNMENT = 64  # Tensor cores are several times slower on a matrix whose size is not aligned.
DROPOUT_FUNCTIONS = frozenset(
    {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
)
ATTENTION_DROPOUT_INDEX = 4  # of `dropout_p` among the arguments of `scaled_dot_product_attention`


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an instance attribute, and restore or remove it on exit."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


def compile_for_training(forward: Forward) -> Forward:
    """Return `forward` compiled for passes with gradients. Validation and sampling have too many shapes to compile."""
    compiled_forward = torch.compile(forward)

    def select_forward(*args: Any, **kwargs: Any) -> Tensor:
        return (compiled_forward if torch.is_grad_enabled() else forward)(*args, **kwargs)

    return select_forward


def checkpoint_for_training(forward: Forward) -> Forward:
    """Return a `forward` that keeps no activations, and runs again in the backward pass."""

    def run_checkpointed(*args: Any, **kwargs: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run_checkpointed


def pad_output_features(layer: nn.Linear) -> Forward:
    """Return a `forward` for `layer` that multiplies by an aligned copy of the weight while gradients are enabled."""
    forward = layer.forward

    def run_padded(x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(x)
        padding = -layer.out_features % VOCABULARY_ALIGNMENT
        weight = F.pad(layer.weight, (0, 0, 0, padding))
        bias = None if layer.bias is None else F.pad(layer.bias, (0, padding))
        return F.linear(x, weight, bias)[..., : layer.out_features]

    return run_padded


def disable_functional_dropout(forward: Forward) -> Forward:
    """Return a `forward` in which `F.dropout` and attention dropout do nothing, whatever `self.training` is."""

    def run_without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        with _NoDropoutMode():
            return forward(*args, **kwargs)

    return run_without_dropout


class _NoDropoutMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in DROPOUT_FUNCTIONS:
            return args[0]
        if func is F.scaled_dot_product_attention:
            if len(args) > ATTENTION_DROPOUT_INDEX:
                args = (*args[:ATTENTION_DROPOUT_INDEX], 0.0, *args[ATTENTION_DROPOUT_INDEX + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
