"""Ways to run the blocks. `x` is `[batch, time, emb_dim]` throughout."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import zoo

MAX_LOOPS = 256


class Sequential(zoo.Stack):
    """Runs each block once, in order."""

    supports_graph_capture = True
    is_sequential = True

    def forward(self, x: Tensor, ctx: zoo.Context, blocks: Sequence[zoo.Block]) -> Tensor:
        for block in blocks:
            x = block(x, ctx)
        return x


class UNet(zoo.Stack):
    """Adds the output of each early block to the input of its mirror image, with a learned weight.

    The weights start at `initial_weight`. With the default of 0, a pretrained model computes what it did.
    """

    supports_graph_capture = True

    def __init__(self, n_layers: int, *, initial_weight: float = 0.0) -> None:
        super().__init__()
        self.skip_weights = nn.Parameter(torch.full((n_layers // 2,), initial_weight))

    def forward(self, x: Tensor, ctx: zoo.Context, blocks: Sequence[zoo.Block]) -> Tensor:
        skips: list[Tensor] = []
        for index, block in enumerate(blocks):
            if len(blocks) - index <= len(skips):
                x = x + self.skip_weights[len(skips) - 1] * skips.pop()
            x = block(x, ctx)
            if index < len(self.skip_weights):
                skips.append(x)
        return x


class Looped(zoo.Stack):
    """Runs the blocks `loops` times, which adds depth without parameters (Universal Transformer).

    The first `prelude` and the last `coda` blocks run once, outside the loop. With `reinject`, the loop's input is
    added to the residual stream again before each repetition.
    """

    supports_graph_capture = True

    def __init__(
        self,
        n_layers: int,
        *,
        loops: Annotated[int, Field(ge=1, le=MAX_LOOPS)] = 2,
        prelude: Annotated[int, Field(ge=0)] = 0,
        coda: Annotated[int, Field(ge=0)] = 0,
        reinject: bool = False,
    ) -> None:
        super().__init__()
        if prelude + coda >= n_layers:
            raise ValueError(f"requires prelude + coda < n_layers, got {prelude} + {coda} and n_layers={n_layers}.")
        self.loops = loops
        self.prelude = prelude
        self.coda = coda
        self.reinject = reinject

    def forward(self, x: Tensor, ctx: zoo.Context, blocks: Sequence[zoo.Block]) -> Tensor:
        coda_start = len(blocks) - self.coda
        for block in blocks[: self.prelude]:
            x = block(x, ctx)
        loop_input = x
        for iteration in range(self.loops):
            if self.reinject and iteration > 0:
                x = x + loop_input
            for block in blocks[self.prelude : coda_start]:
                x = block(x, ctx)
        for block in blocks[coda_start:]:
            x = block(x, ctx)
        return x
