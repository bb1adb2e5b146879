"""The token embedding."""

from torch import Tensor, nn

import zoo
from zoo_plugins.options import Positive


class TokenEmbedding(zoo.Embedding, nn.Embedding):
    """A learned vector for each token id.

    Args:
        scale: Whether to multiply by √emb_dim, which keeps sinusoidal positions from dominating the sum.
        multiplier: A further factor on the output (Granite). Defaults to 1.
    """

    supports_graph_capture = True

    def __init__(
        self, vocab_size: int, emb_dim: int, *, scale: bool = False, multiplier: Positive | None = None
    ) -> None:
        super().__init__(vocab_size, emb_dim)
        self.scale = scale
        self.multiplier = multiplier or 1.0

    def forward(self, ids: Tensor) -> Tensor:  # [batch, time] -> [batch, time, emb_dim]
        x = super().forward(ids)
        if self.scale:  # The factor is rounded to the dtype of `x`, as it was when Gemma was trained.
            x = x * x.new_full((), self.embedding_dim**0.5)
        return x if self.multiplier == 1 else x * self.multiplier
