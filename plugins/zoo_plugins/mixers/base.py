"""The base class of the mixers that replace attention scores with a convolution and a recurrent state."""

from torch import Tensor, nn

import zoo


class ConvolutionalMixer(zoo.Attention):
    """A causal mixer with a depthwise convolution. It encodes token order itself, and ignores the position part."""

    stepwise = True
    applies = ()

    def __init__(self, causal: bool, channels: int, kernel_size: int, bias: bool) -> None:
        super().__init__()
        if not causal:
            raise ValueError("it reads tokens only from left to right, so it cannot be in an encoder.")
        self.conv = nn.Conv1d(channels, channels, kernel_size, groups=channels, bias=bias)

    def apply_convolution(self, x: Tensor, ctx: zoo.Context) -> Tensor:
        """Return the causal convolution of `x`, `[batch, time, channels]`, whose history `ctx` keeps."""
        return ctx.causal_conv1d(self, x, self.conv.weight[:, 0], self.conv.bias)
