"""The base class of weight initializers."""

from torch import Generator, Tensor


class Init:
    """Fills the weights of every `nn.Linear` and `nn.Embedding` in place. Their biases start at zero.

    Draw random numbers only from `generator`. Its seed depends on the model's seed and the tensor's `address`, such
    as "decoder.3.attention.0.out.weight", so two variants start with equal values in the tensors that they share.
    """

    def linear(self, weight: Tensor, address: str, generator: Generator) -> None:
        """Fill a linear layer's `weight`, `[out_features, in_features]`."""
        raise NotImplementedError

    def embedding(self, weight: Tensor, address: str, generator: Generator) -> None:
        """Fill an embedding table's `weight`, `[rows, channels]`."""
        raise NotImplementedError
