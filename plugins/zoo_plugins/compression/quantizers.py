"""Quantizers of linear layers and embeddings. Norms and the routers of experts stay in floating point."""

from collections import Counter
from typing import Literal

import torch
from torch import Tensor, nn

import zoo
from zoo.plugin_api import collect_layer_inputs, iterate_addressed_modules
from zoo_plugins.compression.gptq import quantize_with_gptq
from zoo_plugins.layers.heads import TiedHead

HEAD_ADDRESS = "head.out"


class Int8(zoo.Quantizer):
    """8 bits per weight by round-to-nearest, with a bias correction for the mean error on the calibration data.

    Args:
        activation_bits: With 8, the inputs of all layers but the head are rounded to 8 bits.
    """

    calibration_tokens = 1024

    def __init__(self, *, activation_bits: Literal[8, 16] = 16) -> None:
        self.activation_bits = activation_bits
        self.input_sums: dict[str, Tensor] = {}
        self.input_counts = Counter[str]()

    def quantize(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        layers = select_linear_layers(model)
        collect_layer_inputs(model, batches, layers, self.observe_input)
        for address, layer in layers.items():
            if isinstance(layer.weight, zoo.Packed):  # It is tied to an earlier layer.
                continue
            weight = layer.weight.detach().float().cpu()
            mean_input = torch.zeros(weight.shape[1])
            if self.input_counts[address]:
                mean_input = (self.input_sums[address] / self.input_counts[address]).cpu()
            packed = self.pack_weight(address, weight, mean_input)
            packed.apply_bias_correction(weight, mean_input)
            if self.activation_bits == 8 and address != HEAD_ADDRESS:
                packed.enable_int8_activations()
            model.set_weight(f"{address}.weight", packed.to(model.device, model.dtype))

        for address, module in list(iterate_addressed_modules(model)):
            is_token_table = isinstance(module, nn.Embedding) and "position" not in address.split(".")
            if is_token_table and isinstance(module.weight, Tensor):
                packed = zoo.Packed.nearest(module.weight, 8)
                model.set_weight(f"{address}.weight", packed.to(model.device, model.dtype))
        return model

    def observe_input(self, address: str, x: Tensor) -> None:  # [tokens, in_features]
        self.input_sums[address] = self.input_sums.get(address, 0) + x.sum(0)
        self.input_counts[address] += len(x)

    def pack_weight(self, address: str, weight: Tensor, mean_input: Tensor) -> zoo.Packed:
        return zoo.Packed.nearest(weight, 8)


class Int4(Int8):
    """4 bits per weight by GPTQ. Embeddings keep 8 bits.

    Args:
        head_bits: The bits of the head, which is the most sensitive matrix. With 4, a tied head gets its own weight.
        activation_bits: With 8, the inputs of all layers but the head are rounded to 8 bits.
    """

    calibration_tokens = 8192

    def __init__(self, *, head_bits: Literal[4, 8] = 8, activation_bits: Literal[8, 16] = 16) -> None:
        super().__init__(activation_bits=activation_bits)
        self.head_bits = head_bits
        self.input_products: dict[str, Tensor] = {}

    def quantize(self, model: zoo.Model, batches: list[zoo.Batch]) -> zoo.Model:
        if self.head_bits == 4 and model.head.tied:
            if type(model.head) is not TiedHead:
                raise zoo.ZooError(f"head_bits=4 requires an untied head, and {model.head.choice.name} is tied.")
            model = zoo.rebuild(model, head=model.head.choice.to_table() | {"type": "linear"})
        return super().quantize(model, batches)

    def observe_input(self, address: str, x: Tensor) -> None:
        super().observe_input(address, x)
        self.input_products[address] = self.input_products.get(address, 0) + (x.T @ x).cpu()

    def pack_weight(self, address: str, weight: Tensor, mean_input: Tensor) -> zoo.Packed:
        bits = self.head_bits if address == HEAD_ADDRESS else 4
        token_count = self.input_counts[address]
        if bits == 8 or token_count == 0:  # An expert that received no token has no statistics.
            return zoo.Packed.nearest(weight, bits)
        covariance = self.input_products.pop(address) / token_count - mean_input.outer(mean_input)
        return quantize_with_gptq(weight, covariance, bits)


def select_linear_layers(model: zoo.Model) -> dict[str, nn.Linear]:
    """Return the layers to quantize, by address. Rounding a router would send tokens to other experts."""
    layers = model.linear_layers()
    for address, module in iterate_addressed_modules(model):
        if isinstance(module, nn.Linear) and "layer_inputs" in address.split("."):
            layers[address] = module
    layers = {address: layer for address, layer in layers.items() if "router" not in address.split(".")}
    return layers | {HEAD_ADDRESS: model.head.out}
