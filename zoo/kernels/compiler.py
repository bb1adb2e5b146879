"""Compiles kernels, launches them on torch's OpenMP threads, and records launches for graph capture."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from zoo.kernels.builder import I32, I64, KernelBuilder, Pointer, Value
from zoo.kernels.machine_code import load_machine_code
from zoo.kernels.target import Target, are_kernels_available, get_host_target, is_tracing_active

recorded_steps: ContextVar[list[Any] | None] = ContextVar("recorded_steps", default=None)
"""The list that receives each `KernelCall` while a graph is being captured."""

_compile_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """Machine code whose arguments are all 64-bit integers or addresses."""

    launch: Callable[..., None]  # Takes the thread count and the arguments, and releases the GIL while it runs.
    body_address: int  # The function that each thread runs. It takes the address of an array of the arguments.
    execution_engine: Any  # Owns the code.


class KernelCall(NamedTuple):
    """A kernel with its arguments. A tensor stands for the address of its first element."""

    kernel: CompiledKernel
    arguments: tuple[Tensor | int, ...]
    parallel: bool = True  # Whether all threads run it, or only the first.


@cache
def compile_kernel(
    emit: Callable[..., None], argument_count: int, target: Target | None = None, /, **constants: Any
) -> CompiledKernel:
    """Compile the kernel that `emit(builder, *arguments, **constants)` describes, by default for the host CPU."""
    with _compile_lock:
        target = target or get_host_target()
        engine = load_machine_code(generate_llvm_ir(emit, argument_count, target, **constants), target)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (argument_count + 1))
        launch = signature(engine.get_function_address("launch"))
        return CompiledKernel(launch, engine.get_function_address("body"), engine)


def launch_kernel(kernel: CompiledKernel, *arguments: Tensor | int) -> None:
    """Run `kernel` on all of torch's threads, and record the call if a graph is being captured."""
    if (steps := recorded_steps.get()) is not None:
        steps.append(KernelCall(kernel, arguments))
    with torch._C.DisableTorchFunction():  # The recorder would take `data_ptr` for a read of the tensor's values.
        kernel.launch(torch.get_num_threads(), *convert_to_integers(arguments))


def check_indices(indices: Tensor, count: int) -> None:
    """Raise `IndexError` unless the vector `indices` is within `range(count)`, also at each replay of a graph."""

    def check_values() -> None:
        for index in indices.tolist():
            if not 0 <= index < count:
                raise IndexError(f"index {index} is out of range for a size of {count}.")

    if (steps := recorded_steps.get()) is not None:
        steps.append(check_values)
    with torch._C.DisableTorchFunction():
        check_values()


def convert_to_integers(arguments: Iterable[Tensor | int]) -> list[int]:
    """Replace each tensor in `arguments` by its address."""
    return [argument if isinstance(argument, int) else argument.data_ptr() for argument in arguments]


def can_use_cpu_kernel(x: Tensor) -> bool:
    """Return whether `x` is a plain CPU tensor, and nothing is tracing, transforming or autocasting operators."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and are_kernels_available()
        and not torch.is_autocast_enabled("cpu")
        and (not is_tracing_active() or recorded_steps.get() is not None)
    )


def generate_llvm_ir(emit: Callable[..., None], argument_count: int, target: Target, **constants: Any) -> str:
    """Return an LLVM module with the kernel's `body`, and a `launch` function that runs it on each thread."""
    module = ir.Module()
    module.triple = target.triple

    body = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "body")
    builder = KernelBuilder(body, target)
    arguments = Pointer(Value(builder, body.args[0]), I64)
    emit(builder, *(arguments[index] for index in range(argument_count)), **constants)
    builder.emit_return()

    launch = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * (argument_count + 1)), "launch")
    builder = KernelBuilder(launch, target)
    thread_count, *values = (Value(builder, argument) for argument in launch.args)
    arguments = Pointer(Value(builder, builder.ir.ptrtoint(builder.ir.alloca(I64, argument_count), I64)), I64)
    for index, value in enumerate(values):
        arguments[index] = value
    no_flags = builder.create_constant(0, I32)
    builder.call_function(
        "GOMP_parallel", ir.VoidType(), Value(builder, body), arguments.address, thread_count.convert_to(I32), no_flags
    )
    builder.emit_return()
    return str(module)
