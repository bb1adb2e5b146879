"""Compares the record of a stored run, its `run.json`, with the record of a run that is about to start."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from zoo.config.resolve import resolve_variant
from zoo.config.training_options import PART_OPTIONS, TrainingOptions
from zoo.errors import ZooError
from zoo.pretrained.model import Model
from zoo.registry.catalog import ConfigSource
from zoo.registry.fingerprint import fingerprint_third_party_parts
from zoo.registry.part_config import PartConfig, parse_part_config

type RunRecord = dict[str, Any]

# A resumed run may change these options: they set its length, or how and where the same work is done.
CHANGEABLE_OPTIONS = frozenset(
    {"steps", "patience", "save_every", "loggers", "parallel", "micro_batch_size", "checkpoint_activations"}
)
DATA_READING_OPTIONS = frozenset({"column", "encoding", "packing"})  # The record's data digest covers their effect.


def list_record_differences(stored: RunRecord, current: RunRecord, model: Model, options: TrainingOptions) -> list[str]:
    """Return the record keys and option names in which the `stored` run differs from the `current` one.

    `model` and `options` are those of the current run. The stored record is migrated first, and a key that it
    predates, such as "plugin_sources", matches any value.
    """
    stored = migrate_record(stored, model, options)
    differences = [key for key in ("variant", "weights", "data") if stored[key] != current[key]]
    ignored_options = CHANGEABLE_OPTIONS | DATA_READING_OPTIONS
    if "tokens_version" not in stored:  # `Setup.describe_format1_mismatch` decides whether the template matters.
        ignored_options |= {"chat_template"}
    for name, value in current["options"].items():
        if name not in ignored_options and stored["options"][name] != value:
            differences.append(name)
    for part, fingerprint in current.get("plugin_sources", {}).items():
        if stored.get("plugin_sources", {}).get(part, fingerprint) != fingerprint:
            differences.append(f"the source code of {part}")
    return differences


def fingerprint_plugin_sources(model: Model, options: TrainingOptions) -> dict[str, str]:
    """Return a digest of the source of each third-party part that affects the trained weights."""
    training_parts = [getattr(options, kind) for kind in PART_OPTIONS]
    return fingerprint_third_party_parts([*model.variant.iterate_part_configs(), *training_parts])


def migrate_record(stored: RunRecord, model: Model, options: TrainingOptions) -> RunRecord:
    """Return `stored` with the default of every variant key, training option and part option that it predates.

    `model` and `options` supply the registry, and the classes of parts that were passed from Python. A table that
    names an unknown part or option is returned unchanged, so it matches no current run.
    """
    migrated = {
        "variant": _migrate_variant(stored["variant"], model),
        "options": _migrate_options(stored["options"], model, options),
    }
    return stored | to_json_types(migrated)


def to_json_types(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` as it is after a round trip through `run.json`. An object is represented by its class name."""

    def encode_object(value: object) -> Any:
        return value.to_table() if isinstance(value, PartConfig) else type(value).__name__

    converted: dict[str, Any] = json.loads(json.dumps(table, default=encode_object))
    return converted


def _migrate_variant(table: dict[str, Any], model: Model) -> dict[str, Any]:
    classes = {config.name: config.cls for config in model.variant.iterate_part_configs() if config.plugin is None}
    try:
        variant = resolve_variant(model.variant.name, [ConfigSource(table, "run.json")], model.registry, classes)
    except ZooError:
        return table
    migrated = variant.to_table()
    migrated["tokenizer"].pop("source", None)  # A record omits where the tokenizer's files are.
    return migrated


def _migrate_options(table: dict[str, Any], model: Model, options: TrainingOptions) -> dict[str, Any]:
    migrated = vars(TrainingOptions()) | table
    for field in fields(TrainingOptions):
        current = getattr(options, field.name)
        stored = migrated[field.name]
        if isinstance(current, PartConfig) and isinstance(stored, dict) and stored.get("type") == current.name:
            with suppress(ZooError):
                config = parse_part_config(model.registry, current.kind, stored | {"type": current.cls})
                migrated[field.name] = config.to_table() | {"type": current.name}
    return migrated
