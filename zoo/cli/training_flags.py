"""The flags of the commands that train: one for each field of `TrainingOptions`, and those that name data."""

import os
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from zoo.cli.flags import Command, ModelLoader, parse_settings, parse_value
from zoo.errors import ZooError
lazy from zoo.config.training_options import FOREIGN_OPTION_NAMES, TrainingOptions, parse_training_config
lazy from zoo.training.model_source import ModelSource, open_model_source
lazy from zoo.training.parallel import select_local_device
lazy from zoo.training.result import TrainingResult

REPEATABLE_OPTIONS = ("freeze", "lora_targets", "column", "loggers", "lr_multipliers")
VERBATIM_OPTIONS = ("freeze", "lora_targets", "column", "encoding")  # Their values are never parsed as TOML.
SUMMARY_FIELDS = ("val_loss", "val_metric", "best_step", "steps", "tokens_per_second", "diagnostics", "sample")


def add_data_flags(required: bool) -> Callable[[Command], Command]:
    """Return a decorator that adds `--data` and `--val-data`."""
    shared_settings: dict[str, Any] = {"multiple": True, "callback": _parse_data_locations, "metavar": "PATH"}
    data_help = "A file, directory or glob, hf:owner/name, or the built-in python-docs. Repeatable."
    data_flag = click.option("--data", required=required, help=data_help, **shared_settings)
    validation_help = "Validation data, instead of a split of --data. Repeatable."
    validation_flag = click.option("--val-data", help=validation_help, **shared_settings)
    return lambda command: data_flag(validation_flag(command))


def _parse_data_locations(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> list[str | Path] | None:
    return [name if name.startswith("hf:") else Path(name) for name in names] or None


class TrainingCommand(click.Command):
    """A command with a flag for each training option. Its callback passes their values to `parse_training_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # The flags are added only now, so that `zoo --help` does not import the options.
        existing_names = {parameter.name for parameter in self.params}
        self.params += [_create_flag(field) for field in fields(TrainingOptions) if field.name not in existing_names]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            equivalent = FOREIGN_OPTION_NAMES.get(error.option_name.removeprefix("--").replace("-", "_"))
            if equivalent is None:
                raise
            message = f"{error.option_name}: unknown flag. The equivalent flag is {_get_flag_name(equivalent)}."
            raise click.UsageError(message, ctx) from None


def _create_flag(field: Field[Any]) -> click.Option:
    flag = _get_flag_name(field.name)
    help_text = field.metadata["help_text"]
    if field.type is bool:
        return click.Option([f"{flag}/--no-{flag.removeprefix('--')}"], default=None, help=help_text)
    is_repeatable = field.name in REPEATABLE_OPTIONS
    if is_repeatable:
        help_text += " Repeatable."
    if field.default not in (None, ()):
        help_text += f" Default: {field.default}."
    flags = [flag, "--logger"] if field.name == "loggers" else [flag]
    return click.Option([*flags, field.name], multiple=is_repeatable, metavar="VALUE", help=help_text)


def _get_flag_name(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


def parse_training_flags(flags: Mapping[str, Any], loader: ModelLoader) -> dict[str, Any]:
    """Return the options that `flags` set, as keyword arguments of `zoo.train`."""
    options = {name: _parse_flag_value(name, value) for name, value in flags.items() if value not in (None, ())}
    dtype = loader.placement["dtype"]
    if dtype != "float32":  # Weights stay float32, so `--dtype` can only mean the arithmetic.
        options.setdefault("precision", dtype)
    return options


def _parse_flag_value(name: str, value: Any) -> Any:
    if name in VERBATIM_OPTIONS:
        return list(value) if isinstance(value, tuple) else value
    if name == "lr_multipliers":
        return parse_settings(value, "--lr-multipliers")
    if name == "betas":
        return parse_value(f"[{value.strip('[]')}]")
    if isinstance(value, tuple):
        return [parse_value(text) for text in value]
    return parse_value(value) if isinstance(value, str) else value


def open_for_training(name: str, loader: ModelLoader, options: Mapping[str, Any], is_disposable: bool) -> ModelSource:
    """Validate `options`, and then open the model `name` as the command line asks. See `ModelSource.is_disposable`."""
    parse_training_config(loader.registry, options)
    return open_model_source(
        name,
        loader.registry,
        options,
        has_output=is_disposable,
        device=select_local_device(loader.placement["device"]),
        allow_pickle=loader.placement["allow_pickle"],
        overrides=loader.overrides,
    )


def run_interruptibly(run_training: Callable[[], TrainingResult], out: str) -> TrainingResult:
    """Call `run_training`, and turn an interrupt into an error that says how to resume."""
    try:
        return run_training()
    except KeyboardInterrupt:
        raise ZooError(f"interrupted. To continue the run in {out}, repeat the command with --resume.") from None


def is_main_process() -> bool:
    """Return whether this process prints the result. Under `torchrun`, only the first one does."""
    return os.environ.get("RANK", "0") == "0"


def summarize_result(result: TrainingResult, out: str) -> dict[str, Any]:
    """Return the keys that `--json` prints."""
    return {name: getattr(result, name) for name in SUMMARY_FIELDS} | {"out": out}
