"""Parses the keywords of `generate`: the engine's own, and those that samplers and logits processors add."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from zoo.config.generation_keywords import FOREIGN_OPTION_NAMES
from zoo.config.options import check_option_names, get_dataclass_options, validate_options
from zoo.errors import ZooError, add_error_context
from zoo.registry.part_config import PartConfig, find_part, parse_part_config, to_part_table
from zoo.registry.registry import Entry, Registry
from zoo.registry.signature import Option, define_option

MAX_SAMPLES = 1024
DEFAULT_PROCESSOR_ORDER = 30  # for a plain function, which has no `order` attribute
PART_KEYWORDS = ("sampler", "processors", "guards", "draft")

TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


@dataclass(frozen=True)
class SamplingParams:
    """The engine's own keywords of `generate`. Each field defines a keyword's validation and its CLI flag.

    In the result of `parse_generation_options`, each part is a `PartConfig` or an object that the caller created.
    """

    max_new_tokens: Annotated[int, Field(ge=0)] = define_option(100, "Maximum number of tokens to generate.")
    max_total_tokens: Annotated[int, Field(ge=1)] | None = define_option(
        None, "Maximum number of tokens in the prompt and the output together."
    )
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = define_option(1, "Number of samples, or best beams, per prompt.")
    seed: int | None = define_option(None, "Random seed, which makes sampling reproducible.")
    stop: StopString | Annotated[list[StopString], Field(max_length=100)] = define_option(
        (), "Stop string, which ends the output and is removed from it."
    )
    stop_tokens: list[TokenId] = define_option((), "Stop token ids, in addition to the tokenizer's EOS ids.")
    ignore_end: bool = define_option(False, "Ignore the tokenizer's EOS ids.")
    slide: bool = define_option(
        False, "Continue past the context length by dropping the oldest tokens (context shift)."
    )
    logprobs: Annotated[int, Field(ge=0, le=100)] | None = define_option(
        None, "Return each token's log-probability, with this many top alternatives."
    )
    score_prompt: bool = define_option(False, "Also return the log-probabilities of the prompt's tokens.")
    skip_special: bool = define_option(True, "Omit special tokens from the text.")
    compile: bool = define_option(False, "Decode through torch.compile, and CUDA graphs on a GPU.")
    draft_tokens: Annotated[int, Field(ge=1, le=64)] = define_option(
        8, "Maximum number of speculative tokens per step."
    )
    sampler: Any = define_option(None, "The sampler, as a name or a table with its options.")
    processors: Any = define_option((), "Additional logits processor, as a name or a table.")
    guards: Any = define_option((), "Guard for the prompt and the output, as a name or a table.")
    draft: Any = define_option(None, 'Drafter for speculative decoding, such as "ngram" or a smaller model, or false.')


def list_keywords(registry: Registry) -> dict[str, Entry | None]:
    """Return every keyword of `generate` with the part that adds it, or None for the engine's own.

    No part is imported.
    """
    keywords: dict[str, Entry | None] = {entry.name: entry for entry in registry.entries if entry.kind == "processor"}
    for entry in registry.entries:
        if entry.kind == "sampler":
            keywords |= dict.fromkeys(entry.keywords, entry)
    return keywords | dict.fromkeys(get_dataclass_options(SamplingParams))


def check_defaults(defaults: Mapping[str, Any], registry: Registry) -> None:
    """Raise `ZooError` if `defaults`, the `generation` table of a variant, is invalid."""
    if defaults:
        parse_generation_options(registry, defaults, {})


def parse_generation_options(
    registry: Registry, defaults: Mapping[str, Any], keywords: Mapping[str, Any]
) -> SamplingParams:
    """Validate the `keywords` of one call, merged over the `defaults` of a variant, and resolve their parts.

    A keyword with the value None disables the variant's default.

    Returns:
        The options. `processors` is sorted by order of application, and `draft` is None for the default drafter.

    Raises:
        ZooError: If a keyword is unknown, has an invalid value or conflicts with another.
    """
    entries = list_keywords(registry)
    unavailable_plugins = registry.describe_unavailable_plugins()
    check_option_names([*defaults, *keywords], entries, FOREIGN_OPTION_NAMES, unavailable_plugins)
    values = _merge_keywords(defaults, keywords)

    engine_values = {name: values[name] for name in values if entries[name] is None and name not in PART_KEYWORDS}
    options = validate_options(SamplingParams, engine_values)
    if options.max_total_tokens is not None and "max_new_tokens" not in values:
        options = replace(options, max_new_tokens=options.max_total_tokens)

    keyword_processors = {
        name: _parse_processor_keyword(registry, entry, value)
        for name, value in values.items()
        if (entry := entries[name]) and entry.kind == "processor" and value is not False
    }
    listed_processors = _parse_part_list(registry, "processor", "processors", values)
    sampling_keywords = [name for name, processor in keyword_processors.items() if processor.cls.samples]
    if any(getattr(get_part_class(processor), "samples", False) for processor in listed_processors):
        sampling_keywords.append("processors")

    sampler = _select_sampler(registry, entries, values, keywords.keys(), sampling_keywords, options.n)
    drafter = _parse_drafter(registry, values.get("draft"))
    if hasattr(get_part_class(sampler), "extend"):
        # A search ranks by probability. It overrides the variant's sampling options and rejects the call's.
        _reject_keywords_for_search(keywords, [*sampling_keywords, "draft"])
        keyword_processors = {name: part for name, part in keyword_processors.items() if name not in sampling_keywords}
        drafter = False

    processors = sorted([*keyword_processors.values(), *listed_processors], key=get_processor_order)
    guards = _parse_part_list(registry, "guard", "guards", values)
    return replace(options, sampler=sampler, processors=processors, guards=guards, draft=drafter)


def get_part_class(part: object) -> type[Any]:
    """Return the class of `part`, which is a `PartConfig` or an instance."""
    return part.cls if isinstance(part, PartConfig) else type(part)


def get_primary_option(registry: Registry, entry: Entry, keyword: str) -> Option | None:
    """Return the option of the part `entry` that `keyword` sets: the one of that name, or else its first."""
    options = find_part(registry, entry.kind, entry.name).signature.options
    return options.get(keyword) or next(iter(options.values()), None)


def _merge_keywords(defaults: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    # The two length limits are alternatives, so the call's replaces the variant's.
    if keywords.get("max_new_tokens") is not None or keywords.get("max_total_tokens") is not None:
        merged.pop("max_new_tokens", None)
        merged.pop("max_total_tokens", None)
    merged.update(keywords)
    return {name: value for name, value in merged.items() if value is not None}


def get_processor_order(processor: object) -> int:
    return getattr(get_part_class(processor), "order", DEFAULT_PROCESSOR_ORDER)


def _reject_keywords_for_search(keywords: Mapping[str, Any], incompatible_names: list[str]) -> None:
    for name in incompatible_names:
        value = keywords.get(name)
        if value is not None and value is not False:
            raise ZooError(f"{name}: cannot be combined with a search such as beams. Remove one of them.")


def _parse_processor_keyword(registry: Registry, entry: Entry, value: Any) -> PartConfig:
    """Parse `name=value`, where `value` is the primary option, a table of options, or True for the defaults."""
    options = find_part(registry, "processor", entry.name).signature.options
    primary_option = get_primary_option(registry, entry, entry.name)
    has_option_of_same_name = entry.name in options
    takes_boolean = primary_option is not None and primary_option.annotation is bool
    if not has_option_of_same_name and isinstance(value, Mapping) and value.keys() <= options.keys():
        table = dict(value)
    elif not has_option_of_same_name and value is True and not takes_boolean:
        table = {}
    elif primary_option is None:
        raise ZooError(f"{entry.name}: must be true or false, got {value!r}.")
    else:
        table = {primary_option.name: value}
    return parse_part_config(registry, "processor", {"type": entry.name, **table})


def _parse_part(registry: Registry, kind: str, keyword: str, value: Any) -> Any:
    """Return `value` if it is already an instance of a part, and otherwise its `PartConfig`."""
    required_method = {"guard": "find", "drafter": "propose"}.get(kind, "__call__")
    if not isinstance(value, type | str) and hasattr(value, required_method):
        return value
    with add_error_context(keyword):
        return parse_part_config(registry, kind, value)


def _parse_part_list(registry: Registry, kind: str, keyword: str, values: Mapping[str, Any]) -> list[Any]:
    parts = values.get(keyword, [])
    if not isinstance(parts, list | tuple):
        parts = [parts]
    return [_parse_part(registry, kind, keyword, part) for part in parts]


def _select_sampler(
    registry: Registry,
    entries: Mapping[str, Entry | None],
    values: Mapping[str, Any],
    call_names: Collection[str],
    sampling_keywords: list[str],
    sample_count: int,
) -> Any:
    """Select the sampler from the call's keywords, then from all keywords, then from `sample_count`."""
    sampler_tables: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        entry = entries[name]
        if entry is not None and entry.kind == "sampler":
            sampler_tables.setdefault(entry.name, {})[name] = value

    default_samplers = registry.catalog.defaults["sampler"]
    for names in (values.keys() & call_names, set(values)):
        sampler = _find_requested_sampler(registry, sampler_tables, values, names)
        if sampler is not None:
            return sampler
        if names.intersection(sampling_keywords):
            return parse_part_config(registry, "sampler", default_samplers["random"])
    return parse_part_config(registry, "sampler", default_samplers["random" if sample_count > 1 else "plain"])


def _find_requested_sampler(
    registry: Registry, sampler_tables: Mapping[str, dict[str, Any]], values: Mapping[str, Any], names: set[str]
) -> Any:
    """Return the sampler that the keywords in `names` request, by name or by its own keywords, or None."""
    samplers = []
    for sampler_name, table in sampler_tables.items():
        if names.intersection(table):
            sampler = parse_part_config(registry, "sampler", {"type": sampler_name, **table})
            if sampler.cls.wanted(sampler.options):
                samplers.append(sampler)
    if "sampler" in names:
        value = values["sampler"]
        if isinstance(value, str | Mapping):
            table = to_part_table(value)
            value = sampler_tables.get(table.get("type", ""), {}) | table
        samplers.insert(0, _parse_part(registry, "sampler", "sampler", value))
    if len({get_part_class(sampler) for sampler in samplers}) > 1:
        raise ZooError(f'the options of the sampler "{samplers[-1].name}" cannot be combined with another sampler.')
    return samplers[0] if samplers else None


def _parse_drafter(registry: Registry, value: Any) -> Any:
    """Parse the keyword `draft`. A value that does not identify a drafter is a draft model or its name."""
    if value is None or value is False:
        return value
    is_part = isinstance(value, type | Mapping) or hasattr(value, "propose") or value in registry.list_names("drafter")
    if not is_part:
        value = {"type": registry.catalog.defaults["drafter"]["model"], "model": value}
    return _parse_part(registry, "drafter", "draft", value)
