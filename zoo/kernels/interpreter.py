"""A kernel that runs a table of kernel calls without returning to Python.

The table is an int64 array with one record for each call: the kernel's `body_address`, whether all threads run it,
whether a barrier follows it, the argument count, and the arguments.
"""

from llvmlite import ir

from zoo.kernels.builder import I64, KernelBuilder, Pointer, Value, Variable
from zoo.kernels.compiler import CompiledKernel, compile_kernel

BODY_ADDRESS, IS_PARALLEL, HAS_BARRIER, ARGUMENT_COUNT, FIRST_ARGUMENT = range(5)


def get_interpreter_kernel() -> CompiledKernel:
    """Return a kernel that takes the address of the table and its record count."""
    return compile_kernel(emit_interpreter, 2)


def emit_interpreter(builder: KernelBuilder, table_address: Value, record_count: Value) -> None:
    record_address = Variable(table_address)
    is_first_thread = builder.create_constant(1) - builder.get_thread_index()
    body_type = ir.FunctionType(ir.VoidType(), [I64]).as_pointer()
    for _ in builder.serial_range(0, record_count):
        record = Pointer(record_address.value, I64)
        arguments = record + FIRST_ARGUMENT
        with builder.if_positive(record[IS_PARALLEL].clamp_min(is_first_thread)):
            body = builder.ir.inttoptr(record[BODY_ADDRESS].llvm_value, body_type)
            builder.ir.call(body, [arguments.address.llvm_value])
        with builder.if_positive(record[HAS_BARRIER]):
            builder.wait_at_barrier()
        record_address.value = (arguments + record[ARGUMENT_COUNT]).address
