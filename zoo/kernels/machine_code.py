"""Compiles LLVM IR to machine code, which is cached on disk where the cache directory is writable."""

import hashlib
from contextlib import suppress
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from zoo.errors import ZooError
from zoo.filesystem import get_cache_directory, write_atomically
from zoo.kernels.target import Target

CACHE_ERRORS = (OSError, ZooError, RuntimeError)  # RuntimeError means that the user has no home directory.
CHECKSUM_BYTES = 32


def load_machine_code(llvm_ir: str, target: Target) -> Any:
    """Return an execution engine that owns the compiled code and resolves the addresses of its functions."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(_get_object_code(llvm_ir, target)))
    engine.finalize_object()
    return engine


def create_target_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(target.name, target.features, jit=True)


def optimize_module(llvm_ir: str, machine: Any) -> Any:
    """Return the optimized module. Kernels are unrolled and vectorized by hand, so those passes are off."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    tuning.loop_vectorization = False
    tuning.slp_vectorization = False
    module = llvm.parse_assembly(llvm_ir)
    pass_builder = llvm.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module


def _get_object_code(llvm_ir: str, target: Target) -> bytes:
    file_name = _compute_checksum(f"{llvmlite.__version__} {target} {llvm_ir}".encode()).hex()
    with suppress(*CACHE_ERRORS):
        cached = (get_cache_directory("kernels") / file_name).read_bytes()
        checksum, cached_code = cached[:CHECKSUM_BYTES], cached[CHECKSUM_BYTES:]
        if checksum == _compute_checksum(cached_code):  # Corrupt code would crash the process.
            return cached_code

    machine = create_target_machine(target)
    object_code: bytes = machine.emit_object(optimize_module(llvm_ir, machine))
    with suppress(*CACHE_ERRORS), write_atomically(get_cache_directory("kernels") / file_name, overwrite=True) as path:
        path.write_bytes(_compute_checksum(object_code) + object_code)
    return object_code


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
