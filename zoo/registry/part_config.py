"""A part that is selected by name or by class, with validated options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from zoo.errors import MissingOption, ZooError, add_error_context, describe_exception
from zoo.registry.registry import Entry, Registry, import_target
from zoo.registry.signature import NULL, REQUIRED, Option, Signature, get_signature


@dataclass(frozen=True)
class PartConfig:
    """A part's class and options, from which any number of instances can be created."""

    kind: str
    name: str
    cls: type[Any]
    options: dict[str, Any]  # All of them, including defaults. An option that names a part is a `PartConfig`.
    plugin: str | None = None  # None for a class that was passed from Python.

    def __str__(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items() if value is not None)
        return f"{self.name}({options})" if options else self.name

    @property
    def signature(self) -> Signature:
        return get_signature(cast(type, self.cls))

    def create_part(self, injectable_values: Mapping[str, Any], **option_overrides: Any) -> Any:
        """Call the constructor with the `injectable_values` that it asks for, and with the options.

        Raises:
            ZooError: The constructor raised. The message names the part.
        """
        try:
            return self.cls(**self.signature.select_arguments(injectable_values), **self.options | option_overrides)
        except Exception as error:
            raise ZooError(f'{self.kind} "{self.name}": {describe_exception(error)}') from error

    def list_nested_configs(self) -> list[PartConfig]:
        """Return this config and those among its options, recursively."""
        configs = [self]
        for value in self.options.values():
            if isinstance(value, PartConfig):
                configs += value.list_nested_configs()
        return configs

    def to_table(self) -> dict[str, Any]:
        """Return the TOML table that selects this part with these options."""
        table: dict[str, Any] = {"type": self.name}
        for key, value in self.options.items():
            option = self.signature.options[key]
            if isinstance(value, PartConfig):
                table[key] = value.to_table()
            elif value is not None:
                table[key] = option.serialize_value(value)
            elif option.default is not None:
                table[key] = NULL
        return table


def get_part_label(part: Any) -> Any:
    """Return a part's name. A class that is passed from Python gets a label that no plugin can register."""
    return f"<{part.__name__}>" if isinstance(part, type) else part


def to_part_table(value: Any) -> dict[str, Any]:
    """Convert a name, a class, a table or a `PartConfig` to a table with "type" and options."""
    if isinstance(value, PartConfig):
        return {"type": value.cls if value.plugin is None else value.name, **value.options}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str | type):
        return {"type": value}
    raise ZooError(f'must be a name, a class, or a table with "type" and options, but is {value!r}.')


def parse_part_config(registry: Registry, kind: str, value: Any) -> PartConfig:
    """Return the validated config for a name, a class, or a table with "type" and options."""
    table = to_part_table(value)
    config = find_part(registry, kind, table.pop("type", None))
    for name, option_value in table.items():
        set_option(registry, config, name, option_value, name)
    return complete_part_config(registry, config)


def find_part(registry: Registry, kind: str, part: Any) -> PartConfig:
    """Return the config of a name or a class, with default options. A required option has the value `REQUIRED`."""
    if not isinstance(part, str | type):
        raise ZooError(f'a table for a {kind} needs "type", the name of a part.')
    entry = Entry(kind, get_part_label(part), part) if isinstance(part, type) else registry.get_entry(kind, part)
    cls = entry.import_part()
    base_class = import_target(registry.get_kind(kind).base)
    if not (isinstance(cls, type) and issubclass(cls, base_class)):
        raise ZooError(f'the {kind} "{entry.name}" must be a subclass of {base_class.__name__}.')
    defaults = {name: option.default for name, option in get_signature(cls).options.items()}
    return PartConfig(kind, entry.name, cls, defaults, entry.plugin)


def set_option(registry: Registry, config: PartConfig, name: str, value: Any, location: str) -> None:
    """Validate `value` and store it in `config`. An error message starts with `location`."""
    with add_error_context(location):
        option = config.signature.get_option(name, f'the {config.kind} "{config.name}"')
        if option.part_base:
            config.options[name] = _parse_part_option(registry, option, value)
        else:
            config.options[name] = option.validate_value(value)


def complete_part_config(registry: Registry, config: PartConfig) -> PartConfig:
    """Resolve the parts that options name by default, and return `config`.

    Raises:
        MissingOption: A required option has no value.
    """
    for name, value in config.options.items():
        option = config.signature.options[name]
        if value is REQUIRED:
            raise MissingOption(f'the {config.kind} "{config.name}" needs the option "{name}".')
        if option.part_base and not isinstance(value, PartConfig):
            config.options[name] = _parse_part_option(registry, option, value)
    return config


def _parse_part_option(registry: Registry, option: Option, value: Any) -> PartConfig | None:
    if option.default is None and value in (None, NULL):
        return None
    for kind in registry.kinds.values():
        if kind.scope and import_target(kind.base) is option.part_base:
            return parse_part_config(registry, kind.name, value)
    raise ZooError(f"its annotation names {option.part_base}, which is not the base class of a kind.")
