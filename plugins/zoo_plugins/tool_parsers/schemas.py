"""Inspects a tool's JSON Schema, for the syntaxes that do not write arguments as one JSON object."""

import json
import re
from typing import Any

import zoo

Schema = dict[str, Any]

DEFINITION_KEYS = ("$defs", "definitions")
REFERENCE_PATTERN = re.compile(r"#/(\$defs|definitions)/([^/]+)")
ANNOTATION_KEYS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment", *DEFINITION_KEYS}
)
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})


class ToolSchema:
    """The parameter schema of `tool`, with its `$ref` definitions."""

    def __init__(self, tool: zoo.Tool) -> None:
        self._tool = tool
        self._definitions = {key: tool.parameters[key] for key in DEFINITION_KEYS if key in tool.parameters}

    def list_parameters(self) -> list[tuple[str, Schema, bool]]:
        """Return the name and the schema of each parameter, and whether it is required.

        Raises:
            ZooError: If the schema constrains the arguments in a way that individual parameters cannot express.
        """
        unsupported_keywords = get_keywords(self._tool.parameters) - OBJECT_KEYWORDS
        if re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', json.dumps(self._tool.parameters)):
            unsupported_keywords.add("$ref outside $defs")
        if unsupported_keywords:
            raise zoo.ZooError(
                f'tool "{self._tool.name}": the call syntax of this model cannot enforce '
                f"{', '.join(sorted(unsupported_keywords))} on the parameters."
            )
        return list_properties(self._tool.parameters)

    def attach_definitions(self, schema: Schema) -> Schema:
        """Return `schema` as a standalone schema, in which its references resolve."""
        return schema | self._definitions if '"$ref"' in json.dumps(schema) else schema

    def list_alternatives(self, schema: Schema) -> list[Schema]:
        """Return schemas whose union is `schema`, by expanding `$ref`, `anyOf`, `enum` and a list of types."""
        return self._expand_schema(schema, set()) or [schema]

    def _expand_schema(self, schema: Schema, visited_references: set[str]) -> list[Schema]:
        keywords = get_keywords(schema)
        if keywords == {"$ref"}:
            reference = str(schema["$ref"])
            if reference in visited_references:  # it is already part of the union
                return []
            visited_references.add(reference)
            match = REFERENCE_PATTERN.fullmatch(reference)
            target = _get_object(self._definitions, match[1]).get(match[2]) if match else None
            if isinstance(target, dict):
                return self._expand_schema(target, visited_references)
        if keywords == {"anyOf"} and _is_typed_list(schema["anyOf"], dict):
            members = schema["anyOf"]
            return [option for member in members for option in self._expand_schema(member, visited_references)]
        if keywords - {"type"} == {"enum"} and _is_typed_list(schema["enum"], object):
            return [{"const": value} for value in schema["enum"]]
        if _is_typed_list(schema.get("type"), str):
            return [schema | {"type": type_name} for type_name in schema["type"]]
        return [schema]


def get_keywords(schema: Schema) -> set[str]:
    """Return the keys of `schema` that affect validation."""
    return schema.keys() - ANNOTATION_KEYS


def list_properties(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Return the name and the schema of each property of an object schema, and whether it is required."""
    required_names = schema["required"] if _is_typed_list(schema.get("required"), str) else []
    properties = dict(_get_object(schema, "properties"))
    for name in required_names:
        properties.setdefault(name, _get_object(schema, "additionalProperties"))
    return [
        (name, member if isinstance(member, dict) else {}, name in required_names)
        for name, member in properties.items()
        if member is not False
    ]


def get_constant_string(schema: Schema) -> str | None:
    """Return the only value that `schema` allows, if that is a string."""
    value = schema.get("const")
    return value if isinstance(value, str) and get_keywords(schema) <= {"type", "const"} else None


def is_plain_string(schema: Schema) -> bool:
    """Return whether `schema` allows any string within length limits."""
    return schema.get("type") == "string" and get_keywords(schema) <= {"type", "minLength", "maxLength"}


def get_length_limits(schema: Schema) -> tuple[int, int | None]:
    """Return the `minLength` and the `maxLength` of a string schema.

    Raises:
        ZooError: If one of them is not an integer.
    """
    min_length, max_length = schema.get("minLength", 0), schema.get("maxLength")
    if not isinstance(min_length, int) or not isinstance(max_length, int | None):
        raise zoo.ZooError(f"minLength and maxLength must be integers, got {min_length!r} and {max_length!r}.")
    return min_length, max_length


def _get_object(schema: Schema, key: str) -> Schema:
    value = schema.get(key)
    return value if isinstance(value, dict) else {}


def _is_typed_list(value: object, item_type: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)
