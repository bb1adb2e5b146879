"""Parses the header of a GGUF file: its metadata and the position of each tensor.

`gguf.GGUFReader` builds several NumPy arrays for each token, which takes seconds for a current vocabulary.
"""

import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

import zoo

MAGIC = b"GGUF"
SUPPORTED_VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_ARRAY_LENGTH = 2**24
MAX_ENTRY_COUNT = 2**16

FLOAT32_TYPE, STRING_TYPE, ARRAY_TYPE = 6, 8, 9
STRUCT_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor's data starts, and how it is encoded."""

    path: Path
    shape: tuple[int, ...]
    """In PyTorch's order, which is the reverse of GGUF's."""

    type_id: int
    offset: int
    """In bytes from the start of the file."""


@dataclass(frozen=True)
class Header:
    """Everything in a GGUF file except the tensors' data."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path) -> Header:
    """Parse the header of the GGUF file at `path`. Raises `ZooError` if it is not one, or is damaged."""
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise zoo.ZooError(f"it is not a GGUF file: it does not start with {MAGIC.decode()}.")
            with mmap.mmap(file.fileno(), os.fstat(file.fileno()).st_size, access=mmap.ACCESS_READ) as buffer:
                return _HeaderParser(buffer).parse_header(path)
    except (struct.error, KeyError, OverflowError, TypeError, ZeroDivisionError) as error:
        raise zoo.ZooError(f"the GGUF header is truncated or damaged ({error}). Download or copy it again.") from None
    except OSError as error:
        raise zoo.ZooError(f"cannot read {path}: {error.strerror}.") from None


class _HeaderParser:
    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer = buffer
        self.offset = len(MAGIC)

    def parse_header(self, path: Path) -> Header:
        (version,) = self.read_numbers("I")
        if version not in SUPPORTED_VERSIONS:
            raise zoo.ZooError(f"GGUF version {version} is not supported, only little-endian {SUPPORTED_VERSIONS}.")
        tensor_count = self.read_count(MAX_ENTRY_COUNT)
        key_count = self.read_count(MAX_ENTRY_COUNT)
        metadata = {}
        for _ in range(key_count):
            key = self.read_string()
            metadata[key] = self.read_value(*self.read_numbers("I"))
        entries = []
        for _ in range(tensor_count):
            name = self.read_string()
            (dimension_count,) = self.read_numbers("I")
            shape = self.read_numbers("Q", dimension_count)[::-1]
            type_id, start = self.read_numbers("IQ")
            entries.append((name, shape, type_id, start))
        data_offset = self.offset + -self.offset % metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        tensors = {
            name: TensorInfo(path, shape, type_id, data_offset + start) for name, shape, type_id, start in entries
        }
        return Header(metadata, tensors)

    def read_value(self, value_type: int) -> Any:
        if value_type == STRING_TYPE:
            return self.read_string()
        if value_type == ARRAY_TYPE:
            (element_type,) = self.read_numbers("I")
            length = self.read_count(MAX_ARRAY_LENGTH)
            if element_type == STRING_TYPE:
                return [self.read_string() for _ in range(length)]
            return list(self.read_numbers(STRUCT_FORMATS[element_type], length))
        (number,) = self.read_numbers(STRUCT_FORMATS[value_type])
        if value_type == FLOAT32_TYPE:  # The shortest decimal form recovers 1e-05 from 9.9999997e-06.
            return float(str(numpy.float32(number)))
        return number

    def read_numbers(self, struct_format: str, count: int = 1) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{struct_format}")
        numbers = layout.unpack_from(self.buffer, self.offset)
        self.offset += layout.size
        return numbers

    def read_count(self, max_count: int) -> int:
        (count,) = self.read_numbers("Q")
        if count > max_count:
            raise zoo.ZooError(f"the GGUF header declares {count:,} entries, and the limit is {max_count:,}.")
        return count

    def read_string(self) -> str:
        (length,) = struct.unpack_from("<Q", self.buffer, self.offset)
        start = self.offset + 8
        self.offset = start + length
        if self.offset > len(self.buffer):
            raise struct.error("a string extends past the end of the file")
        return self.buffer[start : self.offset].decode(errors="replace")
