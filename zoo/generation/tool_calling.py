"""Validates the tool options of a chat, and selects the parser for the model's call syntax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from zoo.errors import ZooError, add_error_context, suggest_names
from zoo.interfaces.tool_parser import Tool
from zoo.registry.part_config import PartConfig, find_part, parse_part_config
from zoo.registry.registry import Registry

ToolChoice = Literal["auto", "none", "required"] | Mapping[str, Any]

MAX_TOOLS = 128
TOOL_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(frozen=True)
class ToolSelection:
    """The tools that one response may call, and whether it must."""

    tools: list[Tool]
    requires_call: bool
    allows_parallel_calls: bool

    @property
    def needs_grammar(self) -> bool:
        """Whether calls must be constrained to their schemas."""
        return self.requires_call or any(tool.strict for tool in self.tools)


def select_tools(
    definitions: Sequence[Mapping[str, Any]], tool_choice: ToolChoice, parallel_tool_calls: bool
) -> ToolSelection:
    """Apply `tool_choice` to `definitions`, the result of `validate_tools`.

    Raises:
        ZooError: If a tool is invalid, or `tool_choice` is invalid or requires a tool that is not defined.
    """
    if len(definitions) > MAX_TOOLS:
        raise ZooError(f"tools: at most {MAX_TOOLS} are allowed, got {len(definitions)}.")
    if not isinstance(parallel_tool_calls, bool):
        raise ZooError(f"parallel_tool_calls: must be true or false, got {parallel_tool_calls!r:.60}.")
    tools: dict[str, Tool] = {}
    for definition in definitions:
        with add_error_context("tools"):
            tool = _parse_tool(definition["function"])
        if tool.name in tools:
            raise ZooError(f'tools: "{tool.name}" is defined twice.')
        tools[tool.name] = tool

    if tool_choice == "none":
        return ToolSelection([], requires_call=False, allows_parallel_calls=True)
    if tool_choice == "required" and not tools:
        raise ZooError('tool_choice: "required" needs at least one entry in tools.')
    if tool_choice in ("auto", "required"):
        return ToolSelection(list(tools.values()), tool_choice == "required", parallel_tool_calls)
    name = _get_chosen_name(tool_choice)
    if name not in tools:
        raise ZooError(f'tool_choice: "{name}" is not in tools. {suggest_names(name, tools)}')
    return ToolSelection([tools[name]], requires_call=True, allows_parallel_calls=False)


def find_tool_parser(registry: Registry, chat_template: str) -> PartConfig | None:
    """Return the registered tool parser with the lowest order that matches `chat_template`, or None if none does."""
    parsers = [find_part(registry, "tool_parser", name) for name in registry.list_names("tool_parser")]
    matching_parsers = [parser for parser in parsers if parser.cls.matches_template(chat_template)]
    if not matching_parsers:
        return None
    best_parser = min(matching_parsers, key=lambda parser: parser.cls.order)
    return parse_part_config(registry, "tool_parser", best_parser.name)


def _parse_tool(function: Mapping[str, Any]) -> Tool:
    name = function["name"]
    if not TOOL_NAME_PATTERN.fullmatch(name):
        raise ZooError(f'a name must have 1 to 128 letters, digits, "_", "-" or ".", got {name!r:.60}.')
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ZooError(f'the "parameters" of {name} must be the JSON Schema of an object, got {parameters!r:.60}.')
    strict = function.get("strict") or False
    if not isinstance(strict, bool):
        raise ZooError(f'"strict" of {name} must be true or false, got {strict!r:.60}.')

    schema = {"type": "object", **parameters}
    properties, required_names = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, Mapping) and isinstance(required_names, list):
        has_only_declared_names = all(isinstance(key, str) and key in properties for key in required_names)
        if has_only_declared_names and schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref", "minProperties"}):
            schema.setdefault("additionalProperties", False)  # valid, but a function cannot take them
    return Tool(name, schema, strict)


def _get_chosen_name(tool_choice: object) -> str:
    if isinstance(tool_choice, Mapping) and tool_choice.get("type", "function") == "function":
        function = tool_choice.get("function", tool_choice)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return function["name"]
    raise ZooError(
        'tool_choice: must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
        f"got {tool_choice!r:.60}."
    )
