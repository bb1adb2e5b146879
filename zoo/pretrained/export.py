"""`zoo.export`: runs an exporter, and publishes its output atomically."""

import logging
from pathlib import Path
from typing import Any

from zoo.checkpoint.input_paths import list_input_paths
from zoo.checkpoint.transforms import dequantize_model, has_transform
from zoo.checkpoint.writer import check_unedited, write_model_atomically
from zoo.filesystem import check_output_is_not_input, check_output_path
from zoo.pretrained.loading import ensure_model, outline
from zoo.pretrained.model import Model
from zoo.pretrained.rebuild import rebuild
from zoo.quantization.compact_weight import CompactWeight, widen_compact_weights


def export(
    model: Model | str | Path, out: str | Path, format: str = "hf", *, overwrite: bool = False, **options: Any
) -> Path:
    """Write a model in another tool's format.

    Args:
        model: A model, or anything that `zoo.load` accepts.
        out: The output file or directory.
        format: The name of an exporter, such as "hf" or "gguf".
        overwrite: Whether `out` may exist. In a directory, a model is replaced and other files stay.
        **options: The exporter's options, such as `precision`.

    Returns:
        The output path.

    Raises:
        ZooError: If the format cannot express the model, or if `out` is one of the paths that it was loaded from.
    """
    check_export_output(model if isinstance(model, Model) else outline(model), out, overwrite)
    model = ensure_model(model)
    exporter = model.registry.create_part("exporter", format, **options)
    check_unedited(model)
    if has_transform(model, "quantized") and not exporter.accepts_quantized_weights:
        logging.getLogger("zoo").warning("%s is quantized. Its weights are converted to floats.", model.variant.name)
        model = rebuild(model)
        dequantize_model(model)
    elif any(isinstance(parameter, CompactWeight) for parameter in model.parameters()):
        model = rebuild(model)
    widen_compact_weights(model)
    with write_model_atomically(out, overwrite) as temporary_path:
        exporter.write(model, temporary_path)
    return Path(out).expanduser()


def check_export_output(model: Model, output: str | Path, overwrite: bool) -> None:
    """Raise `ZooError` if `output` is an input of `model`, or has content and `overwrite` is false."""
    check_output_is_not_input(output, list_input_paths(model.variant))
    check_output_path(output, overwrite)
