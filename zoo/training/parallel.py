"""Process groups, collectives and distributed tensors. Everything here also works in a single process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
lazy from torch.distributed.tensor import DTensor, distribute_tensor

_cpu_group = ContextVar[Any]("cpu_group", default=None)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Join the processes that `torchrun` started, unless the caller has already initialized a process group.

    If the caller's group has no CPU backend, as with NCCL alone, a gloo group is added for tensors on the CPU.
    """
    with ExitStack() as stack:
        if count_launched_processes() > 1 and not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        if get_world_size() > 1 and "cpu:" not in dist.get_backend_config():
            group = dist.new_group(backend="gloo")
            stack.callback(dist.destroy_process_group, group)
            stack.callback(_cpu_group.reset, _cpu_group.set(group))
        yield


def get_process_group(device: torch.device | str) -> Any:
    """Return a group of all processes that can communicate tensors on `device`."""
    cpu_group = _cpu_group.get()
    return cpu_group if cpu_group is not None and torch.device(device).type == "cpu" else dist.group.WORLD


def select_local_device(name: str) -> str:
    """Return the device name `name`. Under `torchrun`, "cuda" selects this process's own GPU."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(name)
    return name


def get_rank() -> int:
    """Return this process's index, or 0 if there is no process group."""
    return dist.get_rank() if get_world_size() > 1 else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 if there is no process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def count_launched_processes() -> int:
    """Return the number of processes of the run, also before `join_process_group`."""
    return max(get_world_size(), int(os.environ.get("WORLD_SIZE", 1)))


def all_reduce_sum(values: list[float]) -> list[float]:
    """Return each of `values` summed over all processes, without synchronizing an accelerator."""
    if get_world_size() == 1:
        return values
    return all_reduce_tensor(torch.tensor(values, dtype=torch.float64)).tolist()


def all_reduce_tensor(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all processes in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, group=get_process_group(tensor.device))
    return tensor


def wait_for_processes() -> None:
    """Block until every process has called this function."""
    all_reduce_sum([0])


def is_distributed(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, without importing that class."""
    return hasattr(tensor, "placements")


def gather_full_tensor(tensor: Any) -> Tensor:
    """Return the whole of a sharded tensor, or a plain tensor unchanged. All processes must call it together."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def get_local_shard(tensor: Any) -> Tensor:
    """Return this process's shard of a sharded tensor, or all of a plain one. The result shares its memory."""
    detached = tensor.detach()
    return detached.to_local() if is_distributed(tensor) else detached


def distribute_like(tensor: Tensor, like: Any) -> Tensor:
    """Return the whole `tensor`, which every process has, sharded as `like` is and on its device."""
    if not is_distributed(like):
        return tensor.to(like.device)
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def wrap_local_shard(shard: Tensor, like: Any) -> Tensor:
    """Return a tensor that is sharded as `like` is, of which `shard` is this process's part."""
    shard = shard.to(like.device)
    if not is_distributed(like):
        return shard
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
