"""Devices, dtypes, CPU threads and host memory."""

import ctypes
import math
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

lazy import torch

from zoo.errors import ZooError, suggest_names

DTYPE_NAMES = ("float32", "bfloat16", "float16", "float64")
CGROUP_CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
OMP_PAUSE_SOFT = 1
MIN_HUGE_PAGE_BYTES = 2**20

# Parameters of glibc's mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

_owns_allocator = False


def resolve_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """Return the floating-point dtype with this name.

    Raises:
        ZooError: `dtype` is not one of `DTYPE_NAMES`.
    """
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_NAMES:
        raise ZooError(f'dtype: "{name}" is not supported. {suggest_names(name, DTYPE_NAMES)}')
    return getattr(torch, name)


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device with this name. "auto" is the CUDA GPU if there is one, and otherwise the CPU.

    Raises:
        ZooError: torch cannot allocate memory on `device`.
    """
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # The type depends on the backend.
        raise ZooError(f'device: "{device}" is not available: {str(error).splitlines()[0]}') from None


@cache
def apply_cgroup_thread_limit() -> None:
    """Lower torch's thread count to the container's CPU quota, unless the environment sets the count.

    torch counts the host's cores, and the surplus threads would use up the quota in spin waits.
    """
    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        return
    with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
        quota, period = map(int, CGROUP_CPU_QUOTA_FILE.read_text().split())
        torch.set_num_threads(min(torch.get_num_threads(), math.ceil(quota / period)))


def release_threads() -> None:
    """Terminate the calling thread's OpenMP workers.

    When a process has more workers than cores, even idle ones, OpenMP stops spinning and every barrier is slower.
    """
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Advise Linux to back a large tensor with huge pages. This affects only memory that is still untouched."""
    if hasattr(mmap, "MADV_HUGEPAGE") and tensor.is_cpu and tensor.nbytes > MIN_HUGE_PAGE_BYTES:
        page_start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(page_start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def tune_process_allocator() -> None:
    """Make glibc keep 128 MB of freed memory, so that each layer of a forward pass does not fault it in again.

    glibc cannot undo this: any call of `mallopt` turns off its adaptive thresholds. Only the entry point of a
    process that gpt-zoo owns may call it.
    """
    global _owns_allocator
    _owns_allocator = _has_glibc()
    _configure_malloc(retained_bytes=2**27, max_mmap_count=65536)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep the much larger blocks that a training step frees. Does nothing without `tune_process_allocator`."""
    _configure_malloc(retained_bytes=2**31 - 1, max_mmap_count=0)
    try:
        yield
    finally:
        _configure_malloc(retained_bytes=2**27, max_mmap_count=65536)


def release_free_heap_pages() -> None:
    """Return free memory to the system, also from the gaps between live blocks, which glibc would keep."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _configure_malloc(retained_bytes: int, max_mmap_count: int) -> None:
    if not _owns_allocator:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, retained_bytes)
    libc.mallopt(M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(M_MMAP_MAX, max_mmap_count)
    libc.malloc_trim(retained_bytes)
