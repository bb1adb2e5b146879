"""Pruners that set single weights of the blocks' linear layers to zero (unstructured sparsity)."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

import zoo
from zoo.plugin_api import collect_layer_inputs


class Magnitude(zoo.Pruner):
    """Zeroes the weights with the smallest magnitude, over all layers together."""

    sparse = True
    calibration_tokens = 0

    def __init__(self, amount: float) -> None:
        self.amount = amount

    def prune(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        weights = [layer.weight.detach() for layer in model.linear_layers().values()]
        magnitudes = torch.cat([weight.abs().flatten().float().cpu() for weight in weights]).numpy()
        threshold = float(np.quantile(magnitudes, self.amount, method="lower", overwrite_input=True))
        for weight in weights:
            weight.masked_fill_(weight.abs() <= threshold, 0)
        return model


class Wanda(zoo.Pruner):
    """In each output, zeroes the weights with the lowest product of their magnitude and their input's norm.

    Args:
        pattern: "2:4" keeps two of every four consecutive weights, whatever the `amount`.
    """

    sparse = True

    def __init__(self, amount: float, *, pattern: Literal["2:4"] | None = None) -> None:
        self.amount = 0.5 if pattern else amount
        self.pattern = pattern

    def prune(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        layers = model.linear_layers()
        for address, layer in layers.items():
            if self.pattern and layer.in_features % 4:
                raise zoo.ZooError(
                    f'pattern="2:4" requires a multiple of 4 inputs, and {address} has {layer.in_features}.'
                )
        squared_norms: dict[str, Tensor] = {}

        def observe_input(address: str, x: Tensor) -> None:
            squared_norms[address] = squared_norms.get(address, 0) + x.square().sum(0)

        collect_layer_inputs(model, batches, layers, observe_input)
        for address, layer in layers.items():
            weight = layer.weight.detach()
            input_norms = squared_norms[address].sqrt() if address in squared_norms else 1
            group_size = 4 if self.pattern else layer.in_features
            scores = (weight.abs() * input_norms).view(-1, group_size)
            lowest_indices = scores.topk(round(self.amount * group_size), largest=False).indices
            weight.view_as(scores).scatter_(1, lowest_indices, 0)
        return model
