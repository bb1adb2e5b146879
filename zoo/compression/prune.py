"""`zoo.prune`."""

import logging
from pathlib import Path
from typing import Any

from zoo.compression.calibration_data import build_calibration_batches
from zoo.compression.pipeline import finish_compressed_model, load_float_model, parse_method
from zoo.data.sources import DataSource
from zoo.errors import ZooError
from zoo.pretrained.model import Model
from zoo.pretrained.rebuild import rebuild

logger = logging.getLogger("zoo")


def prune(
    model: Model | str | Path,
    method: Any = None,
    amount: float = 0.2,
    *,
    data: DataSource | None = None,
    val_data: DataSource | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Model:
    """Return a copy of `model` without some of its weights, neurons, heads or layers.

    Args:
        model: A model, or its name or directory.
        method: A pruner's name, class or table. The default is "magnitude".
        amount: The fraction to remove.
        data: Calibration data, of which only the training split is used. By default the model generates it.
        val_data: Separate held-out data. If it is given, all of `data` is used for calibration.
        out: A directory to save the result in.
        **options: The pruner's options.

    Raises:
        ZooError: The model is quantized, the method does not apply to its parts, or `out` exists.
    """
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 < amount < 1:
        raise ZooError(f"amount: the fraction to remove must be above 0 and below 1, but is {amount}.")
    model = load_float_model(model, out)
    config = parse_method(model, "pruner", method, options)
    pruner = config.create_part({"amount": amount})
    batches = []
    if pruner.calibration_tokens:
        batches = build_calibration_batches(model, pruner.calibration_tokens, data, val_data)
    pruned_model = pruner.prune(rebuild(model), batches)
    if not pruner.sparse:
        return finish_compressed_model(pruned_model, None, out)
    logger.warning(
        "Zeros alone make a model neither smaller nor faster. The structured methods in `zoo list pruner` do."
    )
    return finish_compressed_model(pruned_model, {"type": "sparse", "method": config.name, "amount": amount}, out)
