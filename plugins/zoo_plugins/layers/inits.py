"""Weight initialization schemes."""

from torch import Generator, Tensor, nn

import zoo
from zoo_plugins.options import Positive

OUTPUT_PROJECTIONS = (".out.weight", ".down.weight")


class GPT2Init(zoo.Init):
    """N(0, std²), divided by √(2·n_layers) in the projections that write to the residual stream."""

    def __init__(self, n_layers: int, *, std: Positive = 0.02) -> None:
        self.std = std
        self.residual_std = std / (2 * n_layers) ** 0.5

    def linear(self, weight: Tensor, address: str, generator: Generator) -> None:
        writes_residual = address.endswith(OUTPUT_PROJECTIONS) and not address.startswith("head.")
        weight.normal_(0, self.residual_std if writes_residual else self.std, generator=generator)

    def embedding(self, weight: Tensor, address: str, generator: Generator) -> None:
        weight.normal_(0, self.std, generator=generator)


class XavierInit(zoo.Init):
    """Linear weights with variance 2 / (in_features + out_features), and embeddings from N(0, 0.02²)."""

    def linear(self, weight: Tensor, address: str, generator: Generator) -> None:
        nn.init.xavier_normal_(weight, generator=generator)

    def embedding(self, weight: Tensor, address: str, generator: Generator) -> None:
        weight.normal_(0, 0.02, generator=generator)


class ZeroOutputInit(zoo.Init):
    """Zeros in the output projections and an untied head, so that each block starts as the identity.

    Args:
        gain: The other linear weights have a standard deviation of `gain / √in_features`.
        embedding_std: The standard deviation of embeddings.
    """

    def __init__(self, *, gain: Positive = 0.5, embedding_std: Positive = 1.0) -> None:
        self.gain = gain
        self.embedding_std = embedding_std

    def linear(self, weight: Tensor, address: str, generator: Generator) -> None:
        if address.endswith(OUTPUT_PROJECTIONS):
            weight.zero_()
        else:
            weight.normal_(0, self.gain * weight.shape[1] ** -0.5, generator=generator)

    def embedding(self, weight: Tensor, address: str, generator: Generator) -> None:
        weight.normal_(0, self.embedding_std, generator=generator)
