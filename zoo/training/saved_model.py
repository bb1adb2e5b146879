"""Decides which tensors a run's saved model holds, with LoRA adapters merged, kept apart or saved alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from zoo.training.lora import LoRA
from zoo.training.tensor_stream import TensorStream
from zoo.training.training_module import TrainingModule

type TensorReader = Callable[[str], Tensor]

RANK_DIMENSIONS = {"down": 0, "up": 1}  # of each factor of an adapter


def stream_saved_model(module: TrainingModule, read_tensor: TensorReader) -> TensorStream:
    """Return the tensors to save. `read_tensor` returns the whole value at an address of the model or an adapter."""
    model_tensors = module.model.tensors()
    layout = {} if module.options.adapter_only else dict(model_tensors)
    readers = {address: partial(read_tensor, address) for address in layout}

    for address, adapter in module.get_adapters().items():
        if address in layout:
            readers[address] = partial(_read_merged_weight, read_tensor, address, adapter)
            continue
        # The weight is quantized, or is not saved. A quantized one may already have an adapter, which is extended.
        for name, rank_dimension in RANK_DIMENSIONS.items():
            factor_address = f"{address}.{name}"
            shape = list(adapter.get_parameter(name).shape)
            earlier_factor = layout.get(factor_address)
            if earlier_factor is not None:
                shape[rank_dimension] += earlier_factor.shape[rank_dimension]
            layout[factor_address] = torch.empty(shape, dtype=torch.float32, device="meta")
            readers[factor_address] = partial(_read_factor, read_tensor, address, adapter, name, earlier_factor)
    return TensorStream(layout, lambda address: readers[address]())


def _read_merged_weight(read_tensor: TensorReader, address: str, adapter: LoRA) -> Tensor:
    delta_weight: Tensor = _call_adapter(read_tensor, address, adapter, LoRA.compute_delta_weight)
    return read_tensor(address) + delta_weight


def _read_factor(
    read_tensor: TensorReader, address: str, adapter: LoRA, name: str, earlier_factor: Tensor | None
) -> Tensor:
    factor: Tensor = _call_adapter(read_tensor, address, adapter, LoRA.get_stored_tensors)[name]
    return factor if earlier_factor is None else torch.cat([earlier_factor, factor], RANK_DIMENSIONS[name])


def _call_adapter(read_tensor: TensorReader, address: str, adapter: LoRA, method: Callable[[LoRA], Any]) -> Any:
    """Return `method(adapter)` with the parameters that `read_tensor` gives, instead of the adapter's current ones."""
    parameters = {f"adapter.{name}": read_tensor(f"{address}.{name}") for name in RANK_DIMENSIONS}
    return functional_call(_MethodCall(adapter, method), parameters)


class _MethodCall(nn.Module):
    """Exposes a method as `forward`, which is the only one that `functional_call` can call."""

    def __init__(self, adapter: LoRA, method: Callable[[LoRA], Any]) -> None:
        super().__init__()
        self.adapter = adapter
        self.method = method

    def forward(self) -> Any:
        return self.method(self.adapter)
