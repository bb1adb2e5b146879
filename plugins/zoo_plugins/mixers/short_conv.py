"""The gated short convolution of LFM2."""

from torch import Tensor, nn

import zoo
from zoo_plugins.mixers.base import ConvolutionalMixer
from zoo_plugins.options import Count


class GatedShortConv(ConvolutionalMixer):
    """A depthwise convolution over the last `kernel_size` tokens, between an input gate and an output gate (LFM2).

    `conv_bias` adds a bias to the convolution and to both projections.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        causal: bool = True,
        drop_rate: float = 0.0,
        *,
        kernel_size: Count = 3,
        conv_bias: bool = False,
    ) -> None:
        super().__init__(causal, emb_dim, kernel_size, conv_bias)
        self.in_proj = nn.Linear(emb_dim, 3 * emb_dim, bias=conv_bias)
        self.out = nn.Linear(emb_dim, emb_dim, bias=conv_bias)
        self.out_dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        input_gate, output_gate, values = self.in_proj(x).chunk(3, dim=-1)
        output = output_gate * self.apply_convolution(input_gate * values, ctx)
        return self.out_dropout(self.out(output))
