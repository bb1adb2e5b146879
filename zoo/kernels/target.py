"""Describes the CPU that kernels are compiled for, and whether they can run in this process."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import torch

OPENMP_SYMBOLS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_parallel", "GOMP_barrier")
REQUIRED_TORCH_INTERNALS = (
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    "_is_tracing",
    "DisableTorchFunction",
)


@dataclass(frozen=True)
class Target:
    """A CPU, in LLVM's terms."""

    triple: str
    name: str
    features: str  # For example "+avx2,-avx512f".

    def has_feature(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("znver")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def lanes(self) -> int:
        """The number of float32 values in a vector register."""
        if self.has_feature("avx512bw"):
            return 16
        return 8 if self.has_feature("avx2") else 4

    @property
    def register_count(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and not self.has_feature("avx512bw") else 32


@cache
def get_host_target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@cache
def are_kernels_available() -> bool:
    """Return whether kernels can run on torch's OpenMP threads. A second thread pool would compete for the cores."""
    if os.environ.get("ZOO_KERNELS") == "0":
        return False
    if not all(hasattr(torch._C, name) for name in REQUIRED_TORCH_INTERNALS):
        return False
    try:
        torch_library = ctypes.CDLL(torch._C.__file__)  # A symbol lookup also searches its dependencies.
        for name in OPENMP_SYMBOLS:
            llvm.add_symbol(name, ctypes.cast(torch_library[name], ctypes.c_void_p).value)
        get_host_target()
    except OSError, AttributeError, RuntimeError:
        return False
    return True


def is_tracing_active() -> bool:
    """Return whether a dispatch mode (such as a FLOP counter), `vmap` or a tracer must see every operator."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )
