"""Addresses name a tensor by its role, so that a checkpoint stays valid when parts are swapped.

"decoder.3.norm.1.weight" is `weight` inside the second norm that the decoder's fourth block created, whatever
attribute name that block gives the norm.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from torch import Tensor, nn

from zoo.config.keys import STACKS
from zoo.errors import ZooError
from zoo.registry.part_config import PartConfig

type AddressFilter = Callable[[str], bool]


@dataclass(frozen=True)
class PartMetadata:
    """What assembly records on each part that it creates."""

    address: str
    choice: PartConfig
    layer_index: int  # the value of the constructor parameter `layer`

    def __deepcopy__(self, memo: object) -> PartMetadata:
        return self


class LayerAddress(NamedTuple):
    """An address inside a layer, such as ("decoder", 3, "norm.1.weight")."""

    stack: str
    layer_index: int
    suffix: str


def get_part_metadata(module: nn.Module) -> PartMetadata | None:
    """Return the metadata of a part, or None for any other module."""
    return vars(module).get("zoo_origin")


def is_weight_module(value: object) -> bool:
    """Return whether `value` is a module that replaces a weight matrix, as `zoo.Packed` does.

    Such a module has the matrix's `shape` and `numel()`, and `dequantize_rows()` returns its values.
    """
    return isinstance(value, nn.Module) and hasattr(type(value), "dequantize_rows")


def iterate_addressed_modules(module: nn.Module, address: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield `module` and all its descendants, each with its address."""
    if metadata := get_part_metadata(module):
        address = metadata.address
    yield address, module
    for name, child in module.named_children():
        yield from iterate_addressed_modules(child, f"{address}.{name}" if address else name)


def collect_parts(model: nn.Module) -> dict[str, Any]:
    """Return every part of `model`, by address."""
    return {address: module for address, module in iterate_addressed_modules(model) if get_part_metadata(module)}


def collect_tensors(model: nn.Module, *, tied: bool = False) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint stores, by address.

    A tied tensor appears under its first address only, or under all its addresses if `tied` is True.
    """
    tensors: dict[str, Tensor] = {}
    seen_ids: set[int] = set()
    for address, module in iterate_addressed_modules(model):
        for name, tensor in collect_local_tensors(module).items():
            if id(tensor) in seen_ids and not tied:
                continue
            seen_ids.add(id(tensor))
            if tensors.setdefault(f"{address}.{name}", tensor) is not tensor:
                raise ZooError(f"two parts have the address {address}. Call the factory again instead of copying one.")
    return tensors


def collect_weights(model: nn.Module, *, tied: bool = False) -> dict[str, Any]:
    """Return what `collect_tensors` does, with each quantized weight as one module in place of its buffers."""
    weight_modules = {
        address: module for address, module in iterate_addressed_modules(model) if is_weight_module(module)
    }
    weights: dict[str, Any] = {}
    for address, tensor in collect_tensors(model, tied=tied).items():
        parent_address = address.rpartition(".")[0]
        if parent_address in weight_modules:
            weights[parent_address] = weight_modules[parent_address]
        else:
            weights[address] = tensor
    return weights


def collect_local_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers of `module`, without those of its children."""
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            tensors[name] = buffer
    return tensors


def parse_layer_address(address: str) -> LayerAddress | None:
    """Split an address inside a layer. Return None for an address outside the layers."""
    stack, _, remainder = address.partition(".")
    index, _, suffix = remainder.partition(".")
    if stack not in STACKS or not index.isdigit():
        return None
    return LayerAddress(stack, int(index), suffix)


def derive_seed(*key: object) -> int:
    """Return a seed that depends only on `key`, and is the same in every process."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=7).digest())
