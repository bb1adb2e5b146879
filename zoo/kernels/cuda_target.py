"""Whether Triton kernels can run on a tensor, and their registration as torch operators."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton's minimum.


def is_cuda_fast_path_enabled() -> bool:
    """Return whether the user has opted in to CUDA graphs and Triton kernels."""
    return os.environ.get("ZOO_CUDA_FAST_PATH") == "1" and os.environ.get("ZOO_KERNELS") != "0"


def can_use_cuda_kernel(x: Tensor) -> bool:
    """Return whether `x` is a plain tensor on a supported NVIDIA GPU, and no gradient or autocast is involved."""
    return (
        x.is_cuda
        and type(x) is Tensor
        and not torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and not torch.is_autocast_enabled("cuda")
        and x.device.index == torch.cuda.current_device()
        and is_cuda_fast_path_enabled()
        and supports_triton(x.device)
    )


def register_operator(
    name: str, launch: Callable[..., Tensor], infer_output: Callable[..., Tensor], mutated_names: tuple[str, ...] = ()
) -> Any:
    """Return `launch` as the operator `zoo::name`, which graph capture and `torch.compile` treat as one node.

    `torch.library.custom_op` does the same, but its first call spends seconds on importing the compiler.
    """
    torch.library.define(f"zoo::{name}", torch.library.infer_schema(launch, mutates_args=mutated_names))
    torch.library.impl(f"zoo::{name}", ("cuda", "cpu"), launch)  # Triton's interpreter takes CPU tensors.
    torch.library.register_fake(f"zoo::{name}", infer_output)
    return getattr(torch.ops.zoo, name).default


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether Triton is installed and can compile for the CUDA `device`."""
    if torch.version.hip or find_spec("triton") is None:
        return False
    has_c_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton builds a launcher.
    return bool(has_c_compiler) and torch.cuda.get_device_capability(device) >= MIN_COMPUTE_CAPABILITY
