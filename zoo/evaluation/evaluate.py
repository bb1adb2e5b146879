"""`zoo.evaluate`: runs an evaluation task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.data.rows import ColumnSpecification
from zoo.data.sources import Data, DataSource
from zoo.interfaces.training import Task
from zoo.pretrained.loading import ensure_model
from zoo.pretrained.model import Model
from zoo.registry.part_config import parse_part_config, to_part_table


def evaluate(
    model: Model | str | Path,
    data: DataSource,
    task: str | type[Task] | Mapping[str, Any] | None = None,
    *,
    column: ColumnSpecification = None,
    encoding: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the metrics of `model` on a task, with the names of both under "model" and "task".

    Args:
        model: A model, or anything that `zoo.load` accepts.
        data: Anything that `zoo.Data` accepts.
        task: The task's name, class or table. The default is perplexity.
        column: The column that holds the text, or mappings to standard names such as `["prompt=Ticket"]`.
        encoding: The encoding of the data files. The default is UTF-8.
        **options: The task's options, such as `window` or `chat_template`.

    Raises:
        ZooError: If the task, an option or a row is invalid.
    """
    data = Data(data, column, encoding=encoding)
    model = ensure_model(model)
    task_table = to_part_table(task or model.registry.catalog.defaults["task"]) | options
    task_config = parse_part_config(model.registry, "task", task_table)
    with model.evaluation_mode():
        metrics = task_config.create_part({}).run(model, data)
    return {"model": model.variant.name, "task": task_config.name} | metrics
