"""Validates keyword options against a dataclass whose fields were declared with `define_option`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, cast

from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.registry.signature import Option


@cache
def get_dataclass_options(options_class: type) -> dict[str, Option]:
    """Return an `Option` for each field of the dataclass `options_class`, by field name."""
    return {field.name: Option(field.name, field.type, field.default) for field in fields(options_class)}


def check_option_names(
    names: Iterable[str], known_names: Collection[str], foreign_names: Mapping[str, str], hint: str = ""
) -> None:
    """Check that each of `names` is in `known_names`.

    Args:
        names: The option names that the user gave.
        known_names: The valid option names.
        foreign_names: Maps another library's name for an option to the name that is valid here.
        hint: Text to append to the message for a name that is in neither collection.

    Raises:
        ZooError: For the first unknown name. The message names the equivalent or the most similar option.
    """
    for name in names:
        if name in known_names:
            continue
        if name in foreign_names:
            raise ZooError(f'{name}: unknown option. The equivalent option is "{foreign_names[name]}".')
        raise ZooError(f"{name}: unknown option. {suggest_names(name, known_names)}{hint}")


def validate_options[T](options_class: type[T], values: Mapping[str, Any]) -> T:
    """Return `options_class(**values)`, with each value validated against the annotation of its field.

    Every key of `values` must be a field name; `check_option_names` reports those that are not.

    Raises:
        ZooError: If a value does not match its annotation. The message starts with the field's name.
    """
    options = get_dataclass_options(cast(type, options_class))
    validated_values = {}
    for name, value in values.items():
        with add_error_context(name):
            validated_values[name] = options[name].validate_value(value)
    return options_class(**validated_values)
