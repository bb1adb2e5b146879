"""What the engine passes to a captured graph: a step with static shapes, and its tensors on the device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from zoo.acceleration.graph import CacheTensors
from zoo.kernels.cuda_target import is_cuda_fast_path_enabled
from zoo.model.context import Context


@dataclass
class DecodeStep:
    """A forward pass in which every row adds the same number of tokens to the cache.

    Attributes:
        inputs: The tensors that change from step to step. They may be on the host.
        create_context: Returns a context with static shapes, given `inputs` on the model's device.
        create_eager_context: Returns an ordinary context for the same step.
        run_model: Returns the logits for a context.
        cache_tensors: The KV cache and the recurrent state.
        cache_key: Identifies what a graph assumes of the cache: on a GPU, its addresses.
        width_key: Identifies the key count of static shapes. It matters only to a pass that reads `view.width`.
    """

    inputs: list[Tensor]
    create_context: Callable[..., Context]
    create_eager_context: Callable[[], Context]
    run_model: Callable[[Context], Tensor]
    cache_tensors: CacheTensors
    cache_key: Hashable
    width_key: Hashable
    eager_ctx: Context | None = None

    @cached_property
    def key(self) -> Hashable:
        """Identifies the step's shapes."""
        return (*[tensor.shape for tensor in self.inputs], self.cache_key)

    def get_eager_context(self) -> Context:
        """Return the one context that all Python calls of this step share."""
        if self.eager_ctx is None:
            self.eager_ctx = self.create_eager_context()
        return self.eager_ctx


def round_up_batch_size(row_count: int) -> int:
    """Return the batch size of the CUDA graph for `row_count` rows: a power of two, or from 32 on a multiple of 32."""
    return 2 ** (row_count - 1).bit_length() if row_count <= 32 else row_count + -row_count % 32


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. The CUDA fast path copies through pinned memory, so the host does not wait."""
    if tensor.is_cpu and device.type == "cuda" and is_cuda_fast_path_enabled():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def create_host_tensor(rows: list[list[int]]) -> Tensor:
    """Return `rows` as int64 on the CPU, faster than `torch.tensor` does."""
    return torch.from_numpy(np.array(rows, dtype=np.int64))
