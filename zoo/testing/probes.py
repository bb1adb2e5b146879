"""Parts that the checks put next to the part under test, to make its behaviour observable."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.interfaces.decoding import Draft, Drafter
from zoo.interfaces.modules import Block, Position, Stack
from zoo.model.context import Context


class RotatingPosition(Position):
    """A position part that changes the logits if, and only if, attention calls `rotate`."""

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return q, k * (1 + positions[:, None, :, None])


class BiasingPosition(Position):
    """A position part that changes the logits if, and only if, attention calls `bias`."""

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        return -key_positions[:, None, None, :].float()


class SharedTensorReader(Stack):
    """A sequential stack through which each `[batch, time, ...]` tensor from `layer_inputs` changes the logits."""

    def forward(self, x: Tensor, ctx: Context, blocks: Sequence[Block]) -> Tensor:
        direction = torch.linspace(-1, 1, x.shape[-1], dtype=x.dtype, device=x.device)
        shared_names, _ = ctx.list_layer_dependencies()
        for name in shared_names:
            tensor = ctx.get_shared(name)
            if tensor is not None and tensor.shape[:2] == x.shape[:2]:
                features = tensor.reshape(*x.shape[:2], -1).to(x.dtype)
                x = x + features.tanh().mean(-1, keepdim=True) * direction
        for block in blocks:
            x = block(x, ctx)
        return x


class PartlyCorrectDrafter(Drafter):
    """Proposes the next tokens of a known sequence, except that every sixth token of it is wrong."""

    def __init__(self, expected_ids: list[int]) -> None:
        self.proposed_ids = [token_id ^ (index % 6 == 5) for index, token_id in enumerate(expected_ids)]

    def propose(self, draft: Draft) -> list[int]:
        start = len(self.proposed_ids) - draft.remaining
        return self.proposed_ids[start : start + draft.limit]
