"""Writes a safetensors file one tensor at a time, so that sharded tensors need not all be gathered first."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

HEADER_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TensorStream:
    """Named tensors that are produced on demand.

    `read` may be a collective operation. While one process calls `write_file`, all others must then call
    `discard_tensors`.
    """

    layout: Mapping[str, Tensor]
    """For each name, any tensor with the shape and dtype that `read` returns."""

    read: Callable[[str], Tensor]

    def write_file(self, path: Path) -> None:
        """Write the tensors to the safetensors file `path`."""
        header = self._encode_header()
        with path.open("wb") as file:
            file.write(len(header).to_bytes(HEADER_LENGTH_BYTES, "little"))
            file.write(header)
            for name in self._iterate_names():
                tensor = self.read(name).detach().cpu().contiguous()
                file.write(tensor.view(-1).view(torch.uint8).numpy().data)

    def discard_tensors(self) -> None:
        """Read the tensors in the order in which `write_file` does, and keep none."""
        for name in self._iterate_names():
            self.read(name)

    def _iterate_names(self) -> Iterator[str]:
        """Wider dtypes come first, which aligns every tensor to the size of its elements."""
        return iter(sorted(self.layout, key=lambda name: (-self.layout[name].dtype.itemsize, name)))

    def _encode_header(self) -> bytes:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for name in self._iterate_names():
            tensor = self.layout[name]
            end = start + tensor.numel() * tensor.dtype.itemsize
            header[name] = {"dtype": _get_dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
            start = end
        encoded = json.dumps(header).encode()
        return encoded + b" " * (-len(encoded) % HEADER_LENGTH_BYTES)


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    """Return the name that safetensors gives to `dtype`, such as "F32"."""
    [(_, description)] = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return str(description["dtype"])
