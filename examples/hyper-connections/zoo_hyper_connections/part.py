"""Static hyper-connections (Zhu et al., 2024), with one connection for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import zoo


class HyperConnections(zoo.Stack):
    """Widens the residual stream to `n_streams` copies. Each block learns how to read, mix and write them.

    At initialization it computes what the sequential stack computes, so a pretrained model keeps its outputs.
    """

    supports_graph_capture = True

    def __init__(self, n_layers: int, *, n_streams: int = 4) -> None:
        super().__init__()
        if n_streams < 1:
            raise ValueError(f"n_streams must be at least 1, got {n_streams}.")
        self.n_streams = n_streams
        # The parameters are offsets from the plain residual connection, so weight decay pulls towards that.
        self.read_offsets = nn.Parameter(torch.zeros(n_layers, 1, n_streams))
        self.mix_offsets = nn.Parameter(torch.zeros(n_layers, n_streams, n_streams))
        self.write_offsets = nn.Parameter(torch.zeros(n_layers, n_streams, 1))

    def forward(self, x: Tensor, ctx: zoo.Context, blocks: Sequence[zoo.Block]) -> Tensor:  # [batch, time, emb_dim]
        streams = x[:, :, None].expand(-1, -1, self.n_streams, -1)  # [batch, time, n_streams, emb_dim]
        for index, block in enumerate(blocks):
            # Successive blocks start from different streams, which breaks the symmetry between the streams.
            block_input = streams[:, :, index % self.n_streams] + (self.read_offsets[index] @ streams)[:, :, 0]
            block_update = block(block_input, ctx) - block_input
            streams = streams + self.mix_offsets[index] @ streams
            streams = streams + (1 + self.write_offsets[index]) * block_update[:, :, None]
        return streams.mean(2)
