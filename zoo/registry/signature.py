"""Reads the build rule from a part's constructor.

Parameters before the `*` are injected by name. Keyword-only parameters are the part's options.
"""

import inspect
import json
import math
import typing
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from types import NoneType, SimpleNamespace
from typing import Annotated, Any, Protocol

from pydantic import ConfigDict, TypeAdapter, ValidationError

from zoo.errors import ZooError, describe_exception, suggest_names

REQUIRED = inspect.Parameter.empty
NULL = "null"  # How TOML, which has no such value, spells None.
MAX_VALUE_CHARACTERS = 60  # In an error message or a listing.

Location = Annotated[str, "a directory or a hub id"]
"""The annotation for an option that names files. A relative path is resolved against the file that sets it."""


def define_option(default: Any, help_text: str) -> Any:
    """Return a dataclass field whose command-line flag shows `help_text`."""
    return field(default=default, metadata={"help_text": help_text})


class Factory[T](Protocol):
    """The annotation for an injected parameter or an option that creates other parts."""

    def __call__(self, **sizes: Any) -> T:
        """Return a new part. `sizes` override what is injected into it, as in `norm(emb_dim=head_dim)`."""
        ...


@dataclass(frozen=True)
class Option:
    """A named value with a type and a default."""

    name: str
    annotation: Any
    default: Any = REQUIRED

    def __str__(self) -> str:
        if self.default is REQUIRED:
            return f"{self.name} (required)"
        return f"{self.name} = {_format_value(self.default)}"

    @cached_property
    def part_base(self) -> type | None:
        """`Attention` if the annotation is `Factory[Attention]`, optional or not, and None for any other option."""
        for member in (self.annotation, *typing.get_args(self.annotation)):
            if typing.get_origin(member) is Factory:
                return typing.get_args(member)[0]
        return None

    @property
    def is_location(self) -> bool:
        return Location in (self.annotation, *typing.get_args(self.annotation))

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """Validates a tuple that holds the value, because pydantic accepts no config for a bare dataclass."""
        return TypeAdapter(tuple[self.annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[name-defined]

    def validate_value(self, value: Any) -> Any:
        """Return `value` as the annotated type. Validation is strict: `true` is not a number, and "3" is not an int.

        Raises:
            ZooError: The value does not fit the annotation.
        """
        if value == NULL and NoneType in typing.get_args(self.annotation):
            return None
        if isinstance(value, float) and math.isnan(value):
            raise ZooError("must be a number, not nan.")
        try:
            return self._convert_value(value)
        except ValidationError as error:
            requirements = dict.fromkeys(detail["msg"].removeprefix("Input should ") for detail in error.errors())
            requirement = " or ".join(requirements)
            if requirement.startswith("be "):
                requirement = f"must {requirement}"
            raise ZooError(f"{requirement}, but is {_format_value(value)}.") from None

    def serialize_value(self, value: Any) -> Any:
        """Return a validated value in JSON's types, where it has such a form."""
        return self.adapter.dump_python((value,), mode="json", fallback=lambda unchanged: unchanged)[0]

    def _convert_value(self, value: Any) -> Any:
        # JSON mode accepts a list for a tuple and a string for a path, which values from TOML require.
        try:
            json_text = json.dumps([value])
        except TypeError, ValueError:
            return self.adapter.validate_python((value,), strict=True)[0]
        return self.adapter.validate_json(json_text, strict=True)[0]


@dataclass(frozen=True)
class Signature:
    """The parameters of a part's constructor."""

    injected_parameters: dict[str, bool]  # Whether each is required.
    options: dict[str, Option]

    def get_option(self, name: str, part_description: str) -> Option:
        """Return the option with this name, or raise a `ZooError` that mentions `part_description`."""
        if name in self.options:
            return self.options[name]
        if name in self.injected_parameters:
            raise ZooError(f'"{name}" is no option of {part_description}: it is injected from the variant\'s keys.')
        suggestion = suggest_names(name, self.options) if self.options else "It has no options."
        raise ZooError(f'{part_description} has no option "{name}". {suggestion}')

    def select_arguments(self, injectable_values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments for the parameters before the `*`."""
        for name, is_required in self.injected_parameters.items():
            if is_required and name not in injectable_values:
                raise ZooError(
                    f'its constructor asks for "{name}", which cannot be injected. '
                    f"{suggest_names(name, injectable_values)} Options go after a * in the signature."
                )
        return {name: injectable_values[name] for name in self.injected_parameters if name in injectable_values}


@cache
def get_signature(cls: type) -> Signature:
    """Return the injected parameters and the options of the constructor of `cls`."""
    constructor = inspect.unwrap(cls.__init__)  # type: ignore[misc]
    # Only the annotations of options are evaluated, so the others may name types that exist only for a type checker.
    parameters = inspect.signature(constructor, annotation_format=Format.FORWARDREF).parameters
    injected_parameters = {}
    options = {}
    for parameter in list(parameters.values())[1:]:
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            injected_parameters[parameter.name] = parameter.default is REQUIRED
        elif parameter.kind is parameter.KEYWORD_ONLY:
            annotation = _evaluate_annotation(parameter, constructor.__globals__)
            options[parameter.name] = Option(parameter.name, annotation, parameter.default)
    return Signature(injected_parameters, options)


def _evaluate_annotation(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is REQUIRED:
        return type(parameter.default) if isinstance(parameter.default, int | float | str) else Any
    annotated_object = SimpleNamespace(__annotations__={"option": parameter.annotation})
    try:
        return typing.get_type_hints(annotated_object, namespace, include_extras=True)["option"]
    except NameError as error:
        raise ZooError(f'the annotation of "{parameter.name}" is unreadable: {describe_exception(error)}') from None


def _format_value(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False, skipkeys=True)
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: MAX_VALUE_CHARACTERS - 3]}..."
