"""The definition of a study, and the arms that it expands to."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from zoo.config.training_options import TrainingOptions
from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.filesystem import read_toml
from zoo.registry.part_config import get_part_label
from zoo.registry.signature import Option

MAX_KEYS_IN_LABEL = 3  # With more, a one-at-a-time study labels each arm by its one change.
MAX_RUNS = 1000
MODEL_KEYS = ("model", "variant")  # Varying one of these compares whole models.
TRAINING_OPTION_NAMES = {option.name for option in fields(TrainingOptions)}


@dataclass(frozen=True)
class Arm:
    """One combination of the varied values."""

    name: str
    model: Any  # A variant's name, a hub id or a directory.
    overrides: dict[str, Any]
    training: dict[str, Any]


@dataclass(frozen=True)
class Study:
    """The keys of a study file."""

    model: Any
    vary: Mapping[str, Sequence[Any]]
    data: Any = None
    val_data: Any = None
    set: Mapping[str, Any] = field(default_factory=dict)  # Overrides for every arm.
    training: Mapping[str, Any] = field(default_factory=dict)
    seeds: Annotated[int, Field(ge=1, le=100)] = 3
    one_at_a_time: bool = False
    lr_sweep: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for key in fields(self):
            if key.name in ("seeds", "one_at_a_time", "lr_sweep"):
                with add_error_context(key.name):
                    Option(key.name, key.type).validate_value(getattr(self, key.name))
        for name in ("set", "training"):
            if not isinstance(getattr(self, name), Mapping):
                raise ZooError(f"{name}: must be a table, but is {getattr(self, name)!r}.")
        if not isinstance(self.vary, Mapping) or not self.vary:
            raise ZooError("a study needs something to vary, as --vary KEY=ONE,OTHER or a table [vary].")
        for key_name, values in self.vary.items():
            is_list = isinstance(values, list | tuple)
            if not is_list or not values or len({*map(_format_value, values)}) < len(values):
                raise ZooError(f"vary.{key_name}: must be a list of different values, but is {values!r}.")
        if "seed" in self.training or "seed" in self.varied_names:
            raise ZooError("seed: a study sets each run's seed itself. Set their number with `seeds`.")
        if self.lr_sweep and "lr" in self.varied_names:
            raise ZooError("lr_sweep cannot be combined with varying lr.")

    @property
    def varied_names(self) -> list[str]:
        return [key.removeprefix("training.") for key in self.vary]

    def list_arms(self) -> list[Arm]:
        """Return the arms. The first is the baseline, which has the first value of every key."""
        if self.one_at_a_time:
            baseline = {key: values[0] for key, values in self.vary.items()}
            combinations = [baseline]
            combinations += [baseline | {key: value} for key, values in self.vary.items() for value in values[1:]]
        else:
            grid = itertools.islice(itertools.product(*self.vary.values()), MAX_RUNS + 1)
            combinations = [dict(zip(self.vary, values, strict=True)) for values in grid]
        if len(combinations) * self.seeds * max(len(self.lr_sweep), 1) > MAX_RUNS:
            raise ZooError(f"a study may have at most {MAX_RUNS:,} runs. Try --one-at-a-time.")
        if self.one_at_a_time and len(self.vary) > MAX_KEYS_IN_LABEL:
            return [self.create_arm(baseline, labeled_keys=[])] + [
                self.create_arm(changes, labeled_keys=[key for key in changes if changes[key] is not baseline[key]])
                for changes in combinations[1:]
            ]
        return [self.create_arm(combination) for combination in combinations]

    def create_arm(self, changes: Mapping[str, Any], labeled_keys: list[str] | None = None) -> Arm:
        """Return the arm with `changes`. Its label names `labeled_keys`, or by default all of them."""
        model = self.model
        overrides = dict(self.set)
        training = dict(self.training)
        labels = []
        for key, value in changes.items():
            if key in MODEL_KEYS:
                model = value
            elif key.removeprefix("training.") in TRAINING_OPTION_NAMES:
                training[key.removeprefix("training.")] = value
            else:
                overrides[key] = value
            if labeled_keys is None or key in labeled_keys:
                labels.append(_format_value(value) if key in MODEL_KEYS else f"{key}={_format_value(value)}")
        return Arm(", ".join(labels) or ("first values" if changes else "unchanged"), model, overrides, training)


STUDY_KEYS = [key.name for key in fields(Study)]


def read_study_file(path: Path) -> dict[str, Any]:
    """Return the keys of a study file, with relative paths resolved against the file."""
    table = read_toml(path)
    for key in table:
        if key not in STUDY_KEYS:
            raise ZooError(f"{path}: {key}: unknown key. {suggest_names(key, STUDY_KEYS)}")
    if not isinstance(table.get("model"), str):
        raise ZooError(f'{path}: it needs `model`, such as "gpt-tiny".')

    table["model"] = _resolve_relative_path(table["model"], path.parent)
    for key in table.keys() & {"data", "val_data"}:
        names = table[key] if isinstance(table[key], list) else [table[key]]
        table[key] = [_resolve_relative_path(name, path.parent) for name in names]
    table["vary"] = _flatten_keys(table.get("vary", {}))
    return table


def _resolve_relative_path(name: Any, directory: Path) -> Any:
    """Return `name` unchanged unless it matches a file in `directory`, since it may be a variant or a data set."""
    pattern = str(name).lstrip("/")
    return str(directory / str(name)) if pattern and any(directory.glob(pattern)) else name


def _flatten_keys(table: Any) -> Any:
    """Restore dotted keys. TOML reads `norm.eps = [...]` as a table inside a table."""
    if not isinstance(table, Mapping):
        return table
    flattened: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flattened |= {f"{key}.{inner_key}": inner for inner_key, inner in _flatten_keys(value).items()}
        else:
            flattened[key] = value
    return flattened


def _format_value(value: Any) -> str:
    if isinstance(value, str | type):
        return get_part_label(value)
    return json.dumps(value, default=get_part_label)
