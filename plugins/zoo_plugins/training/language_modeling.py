"""The default training objective."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

import zoo
from zoo.plugin_api import compute_cross_entropy, compute_next_token_loss


class LanguageModeling(zoo.Trainer):
    """Cross-entropy of the next token.

    `z_loss` weights a penalty on the squared logarithm of the softmax denominator, which keeps the logits from
    drifting (PaLM uses 1e-4). The validation metric is the cross-entropy alone.
    """

    supports_packing = True
    supports_graph_capture = True
    compute_validation_metric = staticmethod(compute_next_token_loss)

    def __init__(self, *, z_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0) -> None:
        super().__init__()
        self.z_loss = z_loss

    def loss(self, model: zoo.Model, hidden: Tensor, batch: zoo.Batch) -> Tensor:
        return compute_cross_entropy(model, hidden, batch, self.z_loss)
