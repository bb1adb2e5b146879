"""The flags that several commands share."""

import json
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import click
lazy import torch

from zoo.errors import ZooError
from zoo.hardware import resolve_device
lazy from zoo.pretrained.loading import load, outline
lazy from zoo.pretrained.model import Model
lazy from zoo.registry.registry import Registry

Command = Callable[..., Any]
REGISTRY_FLAGS = {
    "--registry": ("FILE", "Read more variants from this file."),
    "--plugin": ("FILE.py", "Load this plugin, which need not be installed."),
    "--disable-plugin": ("NAME", "Disable an installed plugin."),
}
LOAD_PARAMETERS = ("seed", "device", "dtype", "weight_dtype", "allow_pickle", "registry", "plugins")


class CommandLine:
    """The arguments of one invocation. Plugins add commands and flags, so the registry flags are parsed first."""

    def __init__(self, args: list[str]) -> None:
        self.args = list(args)

    @cached_property
    def registry(self) -> Registry:
        options: list[click.Parameter] = [click.Option([flag], multiple=True) for flag in REGISTRY_FLAGS]
        parser = click.Command(None, params=options, add_help_option=False)
        values = parser.make_context(None, self.args, ignore_unknown_options=True, allow_extra_args=True).params
        return Registry(values["registry"], values["plugin"], values["disable_plugin"])


def get_current_registry() -> Registry:
    return click.get_current_context().obj.registry


def add_registry_flags(command: Command) -> Command:
    for flag, (metavar, help_text) in reversed(REGISTRY_FLAGS.items()):
        command = click.option(flag, multiple=True, expose_value=False, metavar=metavar, help=help_text)(command)
    return command


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
option_flag = click.option(
    "--option",
    "options",
    multiple=True,
    callback=lambda _context, _parameter, texts: parse_settings(texts, "--option"),
    metavar="KEY=VALUE",
    help="An option of the selected part; repeatable.",
)


@dataclass
class ModelLoader:
    """Loads models with the command line's `--set`, `--device`, `--dtype` and `--allow-pickle`."""

    overrides: dict[str, Any]
    load_flags: dict[str, Any]

    @property
    def registry(self) -> Registry:
        return get_current_registry()

    @cached_property
    def placement(self) -> dict[str, Any]:
        """The keywords for `zoo.load`. The first access resolves `--device auto`, and reports the choice."""
        if self.load_flags["device"] != "auto":
            return self.load_flags
        device = resolve_device("auto")
        description = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
        click.echo(f"Device: {description}", err=True)
        return self.load_flags | {"device": device.type}

    def load_model(self, name: str, **keywords: Any) -> Model:
        return load(name, registry=self.registry, **self.placement | self.overrides | keywords)

    def load_for_inference(self, name: str) -> Model:
        """Keep 16-bit matrices as they are stored, which is faster and makes them read-only."""
        return self.load_model(name, weight_dtype="auto")

    def outline_model(self, name: str) -> Model:
        return outline(name, registry=self.registry, **self.overrides)


def add_model_flags(command: Command) -> Command:
    """Add the flags that accompany a MODEL argument. The command receives them as a `ModelLoader`."""

    @click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change the variant: norm.eps=1e-6.")
    @click.option("--device", default="auto", help="cpu, cuda, cuda:1 or mps. The default, auto, prefers a CUDA GPU.")
    @click.option("--dtype", default="float32", help="float32, bfloat16 or float16.")
    @click.option("--threads", type=click.IntRange(1, 1024), help="CPU threads; by default, one for each core.")
    @click.option("--allow-pickle", is_flag=True, help="Read weights that exist only as a pickle.")
    @add_registry_flags
    @wraps(command)
    def run_with_loader(
        settings: list[str], device: str, dtype: str, threads: int | None, allow_pickle: bool, **other_flags: Any
    ) -> Any:
        overrides = parse_settings(settings, "--set")
        for key in overrides:
            if key in LOAD_PARAMETERS:
                raise ZooError(f"--set {key}: this is not a key of a variant.")
        if threads:
            torch.set_num_threads(threads)
        loader = ModelLoader(overrides, {"device": device, "dtype": dtype, "allow_pickle": allow_pickle})
        return command(model_loader=loader, **other_flags)

    return run_with_loader


def parse_settings(settings: Iterable[str], flag: str) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of a repeatable flag."""
    table = {}
    for setting in settings:
        key, separator, value = setting.partition("=")
        if not separator or not key.strip():
            raise ZooError(f'{flag} takes KEY=VALUE, but got "{setting}".')
        table[key.strip()] = parse_value(value)
    return table


def parse_value(text: str) -> Any:
    """Parse a TOML or JSON value. Anything else is returned as text, so names need no quotes."""
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError, RecursionError):
        return text if text == "null" else json.loads(text)
    with suppress(ValueError):
        return float(text)  # Neither format allows ".5".
    return text
