"""Output heads, which turn hidden states into logits."""

from torch import Tensor, nn

import zoo
from zoo_plugins.options import Positive


class LinearHead(zoo.Head):
    """Computes logits with its own weight matrix.

    Args:
        bias: Whether the logits have a bias.
        scale: Whether to divide the input by √emb_dim first (T5).
        multiplier: The factor on the logits (Granite, Cohere). Defaults to 1.
        softcap: Limits the logits to `softcap * tanh(logits / softcap)` (Gemma 2).
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        vocab_size: int,
        *,
        bias: bool = False,
        scale: bool = False,
        multiplier: Positive | None = None,
        softcap: Positive | None = None,
    ) -> None:
        super().__init__()
        self.out = nn.Linear(emb_dim, vocab_size, bias=bias)
        self.scale = scale
        self.multiplier = multiplier or 1.0
        self.softcap = softcap

    def forward(self, x: Tensor) -> Tensor:  # [..., emb_dim] -> [..., vocab_size]
        if self.scale:
            x = x * x.shape[-1] ** -0.5
        logits = self.out(x)
        if self.multiplier != 1:
            logits = logits * self.multiplier
        if self.softcap:
            logits = self.softcap * (logits / self.softcap).tanh()
        return logits


class TiedHead(LinearHead):
    """Computes logits with the embedding matrix, which saves `vocab_size × emb_dim` parameters (GPT-2)."""

    supports_graph_capture = True
    tied = True
