"""The kinds that make a model smaller. Each receives a copy of the user's model, and calibration batches."""

from zoo.interfaces.aliases import Model
lazy from zoo.interfaces.training import Batch


class Quantizer:
    """Replaces a model's weights with `zoo.Packed` ones, through `model.set_weight`."""

    calibration_tokens = 4096
    """The number of tokens that `batches` should hold."""

    def quantize(self, model: Model, batches: list[Batch]) -> Model:
        """Return `model` itself after changing it, or a model from `zoo.rebuild`."""
        raise NotImplementedError


class Pruner:
    """Removes a fraction of a model. Its constructor may ask for that fraction as `amount`, between 0 and 1."""

    calibration_tokens = 4096
    """The number of tokens that `batches` should hold."""

    sparse = False
    """Whether it only sets weights to zero (unstructured sparsity). Later training then keeps them at zero."""

    def prune(self, model: Model, batches: list[Batch]) -> Model:
        """Return `model` itself after changing it, or a smaller model from `zoo.rebuild`."""
        raise NotImplementedError
