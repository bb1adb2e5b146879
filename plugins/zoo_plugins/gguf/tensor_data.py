"""Decodes the data of GGUF tensors. Q4_0 and Q8_0 are unpacked to their codes, and other types to floats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import zoo
from zoo.plugin_api import import_optional
from zoo_plugins.gguf.header import TensorInfo

gguf = import_optional("gguf", "gguf")

BLOCK_SIZE = 32
FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK_BITS = {"Q4_0": 4, "Q8_0": 8}


@dataclass(frozen=True)
class QuantizedBlocks:
    """A Q4_0 or Q8_0 tensor: int8 `codes`, and a float16 scale for each block of 32 along the last axis."""

    codes: Tensor
    scales: Tensor
    bits: int

    @property
    def shape(self) -> torch.Size:
        """The shape of the dequantized tensor."""
        return self.codes.shape

    def expand_scales(self) -> Tensor:
        """Return the scale of each code."""
        return self.scales.repeat_interleave(BLOCK_SIZE, dim=-1)

    def dequantize_blocks(self) -> Tensor:
        """Return the float32 values, which are exact."""
        return self.codes * self.expand_scales().float()


def get_type_name(info: TensorInfo) -> str:
    """Return a name such as "Q4_0"."""
    try:
        return gguf.GGMLQuantizationType(info.type_id).name
    except ValueError:
        raise zoo.ZooError(f"the tensor type {info.type_id} is unknown. Upgrade the package gguf.") from None


def compute_byte_count(info: TensorInfo) -> int:
    """Return the size of the tensor's data."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[get_type_name(info)]]
    if not info.shape or 0 in info.shape or info.shape[-1] % block_size:
        raise zoo.ZooError(f"the shape {list(info.shape)} is invalid for a tensor of type {get_type_name(info)}.")
    return math.prod(info.shape) // block_size * block_bytes


def read_tensor(info: TensorInfo) -> Tensor | QuantizedBlocks:
    """Return the tensor's values without rounding them. A float tensor is a copy-on-write mapping of the file."""
    end_offset = info.offset + compute_byte_count(info)
    mapping = torch.UntypedStorage.from_file(str(info.path), shared=False, nbytes=end_offset)
    rows = torch.asarray(mapping[info.offset : end_offset], dtype=torch.uint8).view(*info.shape[:-1], -1)
    type_name = get_type_name(info)
    if type_name in FLOAT_DTYPES:
        return rows.view(FLOAT_DTYPES[type_name])
    if type_name in BLOCK_BITS:
        return _unpack_blocks(rows, BLOCK_BITS[type_name])
    try:
        return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[type_name]))
    except NotImplementedError:
        raise zoo.ZooError(f"{info.path}: the package gguf cannot dequantize the tensor type {type_name}.") from None


def read_floats(tensor: Tensor | QuantizedBlocks) -> Tensor:
    """Return a result of `read_tensor` as a float tensor."""
    return tensor.dequantize_blocks() if isinstance(tensor, QuantizedBlocks) else tensor


def pack_rearranged_blocks(
    sources: Sequence[QuantizedBlocks], rearrange: Callable[[list[Tensor]], Tensor]
) -> zoo.Packed | None:
    """Return `rearrange(sources)` as an exact `Packed`, or None if that splits a block or changes a value."""
    codes = rearrange([source.codes for source in sources])
    if codes.dtype != torch.int8:
        return None
    bits = max(source.bits for source in sources)  # An 8-bit code also holds a 4-bit one.
    if codes is sources[0].codes:
        return zoo.Packed.from_blocks(codes, sources[0].scales, bits)
    if codes.shape[1] % BLOCK_SIZE:
        return None
    scales = rearrange([source.expand_scales() for source in sources]).unflatten(1, (-1, BLOCK_SIZE))
    if not torch.equal(scales, scales[..., :1].expand_as(scales)):
        return None
    return zoo.Packed.from_blocks(codes, scales[..., 0], bits)


def _unpack_blocks(rows: Tensor, bits: int) -> QuantizedBlocks:
    """A block is a float16 scale and 32 codes. Q4_0 has codes 0-15 in the low nibbles, and all offset by 8."""
    blocks = rows.unflatten(-1, (-1, 2 + BLOCK_SIZE * bits // 8))
    scales = blocks[..., :2].contiguous().view(torch.float16).squeeze(-1)
    payload = blocks[..., 2:]
    if bits == 8:
        return QuantizedBlocks(payload.view(torch.int8).flatten(-2), scales, bits)
    codes = torch.cat([payload & 15, payload >> 4], dim=-1).view(torch.int8) - 8
    return QuantizedBlocks(codes.flatten(-2), scales, bits)
