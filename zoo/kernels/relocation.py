"""A kernel that redirects the arguments of later kernel calls to other tensors, which an index selects at run time."""

from typing import NamedTuple

from torch import Tensor

from zoo.kernels.builder import I64, KernelBuilder, Pointer, Value
from zoo.kernels.compiler import KernelCall, compile_kernel

ARGUMENT_ADDRESS, COLUMN, BYTE_OFFSET, RELOCATION_WIDTH = range(4)  # The columns of `relocations`.


class RelocatedArgument(NamedTuple):
    """Stands for a tensor among a call's arguments. Whoever stores the arguments fills in `ARGUMENT_ADDRESS`."""

    relocation: Tensor  # Its row of `relocations`.


def create_relocation_call(index: Tensor, addresses: Tensor, relocations: Tensor) -> KernelCall:
    """Return the call that sets each argument in `relocations` to `addresses[index, column] + byte_offset`.

    All three tensors are int64. The kernel does not check `index`.
    """
    arguments = (index, addresses, addresses.shape[1], relocations, len(relocations))
    return KernelCall(compile_kernel(emit_relocation, 5), arguments, parallel=False)


def emit_relocation(builder: KernelBuilder, *arguments: Value) -> None:
    index_address, addresses_address, column_count, relocations_address, relocation_count = arguments
    addresses = Pointer(addresses_address, I64) + Pointer(index_address, I64)[0] * column_count
    for row in builder.serial_range(0, relocation_count):
        relocation = Pointer(relocations_address, I64) + row * RELOCATION_WIDTH
        Pointer(relocation[ARGUMENT_ADDRESS], I64)[0] = addresses[relocation[COLUMN]] + relocation[BYTE_OFFSET]
