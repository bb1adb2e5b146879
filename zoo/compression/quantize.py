"""`zoo.quantize`."""

from pathlib import Path
from typing import Any

import torch

from zoo.compression.calibration_data import build_calibration_batches
from zoo.compression.pipeline import finish_compressed_model, load_float_model, parse_method
from zoo.data.sources import DataSource
from zoo.pretrained.model import Model
from zoo.pretrained.rebuild import rebuild


def quantize(
    model: Model | str | Path,
    method: Any = None,
    *,
    data: DataSource | None = None,
    val_data: DataSource | None = None,
    out: str | Path | None = None,
    **options: Any,
) -> Model:
    """Return a copy of `model` with quantized weights.

    Args:
        model: A model, or its name or directory.
        method: A quantizer's name, class or table. The default is "int8".
        data: Calibration data, of which only the training split is used. By default the model generates it.
        val_data: Separate held-out data. If it is given, all of `data` is used for calibration.
        out: A directory to save the result in.
        **options: The quantizer's options.

    Raises:
        ZooError: The model is already quantized, or `out` exists.
    """
    model = load_float_model(model, out)
    config = parse_method(model, "quantizer", method, options)
    quantizer = config.create_part({})
    batches = build_calibration_batches(model, quantizer.calibration_tokens, data, val_data)
    with torch.no_grad():
        quantized_model = quantizer.quantize(rebuild(model), batches)
    return finish_compressed_model(quantized_model, {"type": "quantized", "method": config.name}, out)
