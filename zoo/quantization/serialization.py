"""How a checkpoint stores a `Packed` weight: each buffer under the weight's address, as in `ADDRESS.words`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo.errors import add_error_context
from zoo.quantization.packed import Packed

BUFFER_NAMES = ("words", "shift", "block_size", "input_bits", "down", "up")


def join_packed_tensors(
    tensors: Mapping[str, Callable[[], Tensor]], shapes: Mapping[str, torch.Size]
) -> dict[str, Callable[[], Any]]:
    """Replace the readers of each quantized weight's buffers with one reader that returns a `Packed`.

    Args:
        tensors: A reader for each stored name.
        shapes: The shape of the unquantized tensor at each address.
    """
    joined: dict[str, Callable[[], Any]] = dict(tensors)
    for address, shape in shapes.items():
        if f"{address}.words" in joined:
            buffers = {name: joined.pop(f"{address}.{name}") for name in BUFFER_NAMES if f"{address}.{name}" in joined}
            joined[address] = partial(_read_packed, buffers, address, shape)
    return joined


def _read_packed(buffers: Mapping[str, Callable[[], Tensor]], address: str, shape: torch.Size) -> Packed:
    with add_error_context(address):
        return Packed.from_state_dict({name: read_buffer() for name, read_buffer in buffers.items()}, shape)
