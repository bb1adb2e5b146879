"""Destinations for training metrics."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import zoo
from zoo.plugin_api import import_optional


class TensorBoard(zoo.Logger):
    """Writes TensorBoard events to `tensorboard/` in the run directory."""

    def __init__(self, folder: Path) -> None:
        tensorboard = import_optional("torch.utils.tensorboard", "tensorboard")
        self.writer = tensorboard.SummaryWriter(folder / "tensorboard")

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._write_metric(name, value, metrics["step"])

    def close(self) -> None:
        self.writer.close()

    def _write_metric(self, name: str, value: Any, step: int) -> None:
        if isinstance(value, str):
            self.writer.add_text(name, value, step)
        elif isinstance(value, Mapping):
            for key, nested_value in value.items():
                self._write_metric(f"{name}/{key}", nested_value, step)
        else:
            self.writer.add_scalar(name, value, step)
