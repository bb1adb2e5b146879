"""The steps that `zoo.quantize` and `zoo.prune` share."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zoo.checkpoint.transforms import has_transform
from zoo.errors import ZooError
from zoo.filesystem import check_output_path
from zoo.pretrained.loading import ensure_model
from zoo.pretrained.model import Model
from zoo.registry.part_config import PartConfig, parse_part_config, to_part_table


def load_float_model(source: Model | str | Path, out: str | Path | None) -> Model:
    """Return the model to compress, after checking that the result can be written to `out`."""
    if out is not None:
        check_output_path(out)
    model = ensure_model(source)
    if has_transform(model, "quantized"):
        raise ZooError(f"{model.variant.name} is already quantized. Start from the original, and quantize last.")
    return model


def parse_method(model: Model, kind: str, method: Any, options: dict[str, Any]) -> PartConfig:
    """Return the config of the quantizer or pruner `method`, or of the default one."""
    table = to_part_table(method or model.registry.catalog.defaults[kind]) | options
    return parse_part_config(model.registry, kind, table)


def finish_compressed_model(model: Model, transform: dict[str, Any] | None, out: str | Path | None) -> Model:
    """Record `transform`, detach the model from the checkpoint that it came from, and save it if `out` is set."""
    if transform is not None:
        model.transforms.append(transform)
    model.variant = replace(model.variant, weights=None)
    model.load_report = None
    if out is not None:
        model.save(out)
    return model.eval()
