"""The loss curve of a run."""

import logging
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, import_optional
from zoo.filesystem import write_atomically

CURVES = (("loss", "training", "-"), ("val_loss", "validation", "o-"))  # metric, label, line style


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    """Write an SVG plot of the training and validation loss to `path`, or log why matplotlib is unavailable."""
    try:
        figure = create_figure(7, 4)
    except ZooError as error:
        logging.getLogger("zoo").warning("The loss plot was skipped: %s", error)
        return
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    for metric, label, line_style in CURVES:
        lines = [line for line in history if metric in line]
        steps = [line["step"] for line in lines]
        values = [line[metric] for line in lines]
        axes.plot(steps, values, line_style, label=label, linewidth=1)
    axes.legend()
    with write_atomically(path, overwrite=True) as temporary_path:
        figure.savefig(temporary_path, format="svg")


def create_figure(width: float, height: float, layout: str = "constrained") -> Any:
    """Return a matplotlib figure of this size in inches, which needs no display."""
    return import_optional("matplotlib.figure", "reports").Figure(figsize=(width, height), layout=layout)
