"""Creates a CLI flag for each keyword of `generate`, including the keywords that plugins add."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from zoo.cli.flags import get_current_registry, parse_value
from zoo.errors import MissingOption, ZooError
from zoo.filesystem import read_json
lazy from zoo.config.generation_keywords import FOREIGN_OPTION_NAMES
lazy from zoo.config.generation_options import (
    PART_KEYWORDS,
    SamplingParams,
    get_primary_option,
    list_keywords,
    parse_generation_options,
)
lazy from zoo.config.options import get_dataclass_options
lazy from zoo.registry.registry import Entry, Registry


class DecodingFlag(click.Option):
    """A flag that `DecodingCommand` created for a keyword of `generate`."""

    def make_metavar(self, ctx: click.Context) -> str:
        """Return the placeholder that `--help` shows for the flag's value."""
        return "VALUE"


class DecodingCommand(click.Command):
    """A command whose callback receives the generation flags as extra keywords, for `parse_decoding_flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Add the flags of the current registry's keywords, and then parse `args`."""
        self.params = [param for param in self.params if not isinstance(param, DecodingFlag)]
        reserved_names = {param.name for param in self.params}
        self.params += [flag for flag in _create_engine_flags() if flag.name not in reserved_names]
        shows_help = "-h" in args or "--help" in args
        for name, entry in list_keywords(ctx.obj.registry).items():
            if entry is None or name in reserved_names or not name.isidentifier():
                continue
            args = _add_implicit_true(_format_flag(name), args)
            help_text = _get_help_text(entry) if shows_help else None  # it requires importing the part
            self.params.append(DecodingFlag([_format_flag(name), name], multiple=True, help=help_text))
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            keyword = error.option_name.removeprefix("--").replace("-", "_")
            if keyword not in FOREIGN_OPTION_NAMES:
                raise
            equivalent_flag = _format_flag(FOREIGN_OPTION_NAMES[keyword])
            message = f"No such option '{error.option_name}'. The equivalent flag is {equivalent_flag}."
            raise click.UsageError(message, ctx) from None


def parse_decoding_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the generation flags that were given to keywords of `generate`, and validate them.

    Raises:
        ZooError: If a value is invalid. The model is not needed, so this is reported before it loads.
    """
    registry = get_current_registry()
    keywords: dict[str, Any] = {}
    for name, value in flags.items():
        if isinstance(value, bool):
            keywords[name] = value
        elif value:
            keywords[name] = _parse_flag_value(registry, name, value)
    with suppress(MissingOption):  # the variant's defaults may provide it
        parse_generation_options(registry, {}, keywords)
    return keywords


def _format_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _create_engine_flags() -> list[DecodingFlag]:
    flags = []
    for field in fields(SamplingParams):
        flag = _format_flag(field.name)
        help_text = field.metadata["help_text"]
        if field.type is bool:
            negated_flag = _format_flag(f"no_{field.name}")
            flags.append(DecodingFlag([f"{flag}/{negated_flag}", field.name], default=None, help=help_text))
            continue
        spellings = [flag]
        if field.name in PART_KEYWORDS and flag.endswith("s"):
            spellings.append(flag.removesuffix("s"))
        flags.append(DecodingFlag([*spellings, field.name], multiple=True, help=help_text))
    return flags


def _parse_flag_value(registry: Registry, name: str, texts: tuple[str, ...]) -> Any:
    """Return the first interpretation of `texts` that the option accepts: a value, a string, or a list of either."""
    values = [parse_value(text) for text in texts]
    if name in ("processors", "guards"):
        return values
    entry = list_keywords(registry)[name]
    option = get_primary_option(registry, entry, name) if entry else get_dataclass_options(SamplingParams)[name]
    if option is None or name in PART_KEYWORDS:
        return values[-1]

    candidates: list[Any] = []
    if len(texts) == 1:
        if not isinstance(values[0], str):
            candidates.append(values[0])
        candidates.append(texts[0])
    candidates += [values, list(texts), values[-1]]
    for candidate in candidates:
        with suppress(ZooError):
            option.validate_value(candidate)
            return candidate
    if texts[-1].lower().endswith(".json"):
        return read_json(Path(texts[-1]))
    return values[-1]


def _get_help_text(entry: Entry) -> str:
    if entry.keywords:
        return f'An option of the sampler "{entry.name}".'
    try:
        docstring = entry.import_part().__doc__ or ""
    except ZooError as error:
        return str(error)
    return docstring.strip().partition("\n")[0]


def _add_implicit_true(flag: str, args: list[str]) -> list[str]:
    """Return `args` with each `flag` that has no value rewritten as `flag=true`."""
    return [
        f"{flag}=true" if argument == flag and next_argument.startswith("--") else argument
        for argument, next_argument in pairwise([*args, "--"])
    ]
