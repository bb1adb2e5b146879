"""A JSON Schema for registry files, generated from the keys and signatures that validate them."""

from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from zoo.config.keys import KEYS, OPTION_TABLES, STACKS
from zoo.config.settings import SCOPE_SPECIFICITY, collect_key_scopes
from zoo.errors import ZooError
from zoo.registry.kinds import Kind
from zoo.registry.part_config import find_part
from zoo.registry.registry import Registry, import_target
from zoo.registry.signature import NULL, Option

type Schema = dict[str, Any]


def schema(registry: Registry | None = None) -> Schema:
    """Return the JSON Schema of registry files. It covers the parts in `registry`, except those that fail to load."""
    registry = registry or Registry()
    definitions: Schema = {}
    properties: Schema = {}
    for name, key in KEYS.items():
        properties[name] = _create_option_schema(key.option, definitions) | {"description": key.help_text}
    for kind in registry.kinds.values():
        if kind.scope:
            definitions[kind.name] = _create_kind_schema(registry, kind, definitions)
            properties[kind.name] = _create_reference(kind.name)
    properties |= dict.fromkeys(STACKS, _create_reference("stack-table"))
    properties |= {name: {"type": "object"} for name in OPTION_TABLES}
    properties["layers"] = {"type": "object", "additionalProperties": _create_reference("layer-table")}

    key_scopes = collect_key_scopes(registry)
    for scope, specificity in SCOPE_SPECIFICITY.items():
        allowed_keys = [name for name in properties if SCOPE_SPECIFICITY[key_scopes[name]] >= specificity]
        definitions[f"{scope}-table"] = _create_object_schema({name: properties[name] for name in allowed_keys})
    variants = {"type": "object", "additionalProperties": _create_reference("model-table")}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpt-zoo registry",
        **_create_object_schema({"variants": variants, "defaults": {"type": "object"}}),
        "$defs": definitions,
    }


def _create_kind_schema(registry: Registry, kind: Kind, definitions: Schema) -> Schema:
    """Return the schema that accepts each part of `kind`, as a name or as a table with options."""
    kinds_by_base = {import_target(other.base): other.name for other in registry.kinds.values() if other.scope}
    alternatives: list[Schema] = [{"const": False}] if kind.is_optional else []
    for name in registry.list_names(kind.name):
        with suppress(ZooError):
            part = find_part(registry, kind.name, name)
            name_schema = {"const": name, "description": (part.cls.__doc__ or "").partition("\n")[0]}
            properties: Schema = {"type": name_schema}
            for option_name, option in part.signature.options.items():
                if option.part_base in kinds_by_base:
                    properties[option_name] = _create_reference(kinds_by_base[option.part_base])
                else:
                    properties[option_name] = _create_option_schema(option, definitions)
            alternatives += [name_schema, _create_object_schema(properties)]
    return {"anyOf": alternatives} if alternatives else {"not": {}}


def _create_option_schema(option: Option, definitions: Schema) -> Schema:
    """Return the schema of one value, and add the types that it refers to to `definitions`."""
    try:
        tuple_schema = option.adapter.json_schema()
    except PydanticUserError:  # The type has no JSON equivalent.
        return {}
    definitions |= tuple_schema.get("$defs", {})
    value_schema = tuple_schema["prefixItems"][0]
    if "anyOf" in value_schema:
        value_schema["anyOf"] = [
            {"const": NULL} if alternative == {"type": "null"} else alternative for alternative in value_schema["anyOf"]
        ]
    return value_schema


def _create_object_schema(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _create_reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
