"""`CompactWeight`: a float32 matrix that is stored in 16 bits, for checkpoints that have no more."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from zoo.errors import ZooError
from zoo.kernels.linear import compute_linear


class CompactWeight(Tensor):
    """A read-only parameter with dtype float32, whose values are held in bfloat16 or float16.

    Linear and embedding layers read the 16-bit values and widen them in registers, so their results equal those
    of a float32 copy at half the memory traffic. Any other operator receives a temporary float32 copy.

    Attributes:
        stored: The contiguous 16-bit matrix.
    """

    stored: Tensor

    @staticmethod
    def __new__(cls, stored: Tensor) -> CompactWeight:
        weight = Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, device=stored.device)
        weight.stored = stored
        return weight

    def __init__(self, stored: Tensor) -> None:
        """`stored` is kept without a copy."""

    @classmethod
    def create_parameter(cls, stored: Tensor) -> nn.Parameter:
        """Return a frozen parameter that holds the 16-bit matrix `stored`."""
        return nn.Parameter(cls(stored.contiguous()), requires_grad=False)

    def widen_to_float32(self) -> Tensor:
        """Return an ordinary tensor with the same values."""
        return self.stored.float()

    def data_ptr(self) -> int:
        return self.stored.data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CompactWeight.create_parameter, (self.stored,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return CompactWeight.create_parameter(self.stored.clone())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CompactWeight({list(self.shape)}, stored as {self.stored.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            return compute_linear(args[0], args[1].stored, args[2] if len(args) > 2 else kwargs.get("bias"), widen=True)
        if func is F.embedding and isinstance(args[1], cls):
            return F.embedding(args[0], args[1].stored, *args[2:], **kwargs).float()
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise _create_read_only_error()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].stored)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise _create_read_only_error()
        args, kwargs = tree_map_only(cls, cls.widen_to_float32, (args, kwargs or {}))
        return func(*args, **kwargs)


def widen_compact_weights(model: nn.Module) -> None:
    """Replace each `CompactWeight` of `model` by a trainable float32 parameter. Tied weights stay tied."""
    replacements: dict[int, nn.Parameter] = {}
    compact_weights = []  # Keeps them alive, so that their ids stay unique.
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, CompactWeight):
                if id(weight) not in replacements:
                    replacements[id(weight)] = nn.Parameter(weight.widen_to_float32())
                    compact_weights.append(weight)
                setattr(module, name, replacements[id(weight)])


def _create_read_only_error() -> ZooError:
    return ZooError('a weight that was loaded with weight_dtype="auto" is read-only. Load the model without it.')
