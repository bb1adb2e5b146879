"""The kinds of part that the core uses."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Scope = Literal["model", "stack", "layer"]

CORE_CONTRACT = "zoo.testing.contracts:list_checks"
TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "scaffold" / "parts"


@dataclass(frozen=True)
class Kind:
    """A role that parts can fill. A string of the form "module:name" is imported on first use."""

    name: str
    base: str | type  # the base class of its parts
    scope: Scope | None  # the narrowest table of a variant that may choose it; None if variants do not
    contract: str | Callable[..., Any] | None = None  # lists the checks that `zoo check` runs
    template: Path | None = None  # the source file that `zoo new-plugin` starts from
    plugin: str | None = None  # the plugin that added it
    is_optional: bool = False  # whether a model may have no part of this kind


def _define_core_kind(name: str, base: str, scope: Scope | None = None, *, is_optional: bool = False) -> Kind:
    template = TEMPLATE_DIRECTORY / f"{name}.py.in"
    return Kind(name, base, scope, CORE_CONTRACT, template, is_optional=is_optional)


CORE_KINDS = (
    _define_core_kind("tokenizer", "zoo:Tokenizer", "model"),
    _define_core_kind("embedding", "zoo:Embedding", "model"),
    _define_core_kind("layer_inputs", "zoo:LayerInputs", "stack", is_optional=True),
    _define_core_kind("position", "zoo:Position", "layer"),
    _define_core_kind("stack", "zoo:Stack", "stack"),
    _define_core_kind("block", "zoo:Block", "layer"),
    _define_core_kind("norm", "zoo:Norm", "layer"),
    _define_core_kind("attention", "zoo:Attention", "layer"),
    _define_core_kind("feedforward", "zoo:FeedForward", "layer"),
    _define_core_kind("activation", "zoo:Activation", "layer"),
    _define_core_kind("head", "zoo:Head", "model"),
    _define_core_kind("init", "zoo:Init", "model"),
    _define_core_kind("sampler", "zoo:Sampler"),
    _define_core_kind("processor", "zoo:Processor"),
    _define_core_kind("guard", "zoo:Guard"),
    _define_core_kind("drafter", "zoo:Drafter"),
    _define_core_kind("tool_parser", "zoo:ToolParser"),
    _define_core_kind("trainer", "zoo:Trainer"),
    _define_core_kind("optimizer", "zoo:Optimizer"),
    _define_core_kind("schedule", "zoo:Schedule"),
    _define_core_kind("logger", "zoo:Logger"),
    _define_core_kind("task", "zoo:Task"),
    _define_core_kind("quantizer", "zoo:Quantizer"),
    _define_core_kind("pruner", "zoo:Pruner"),
    _define_core_kind("family", "zoo:Family"),
    _define_core_kind("exporter", "zoo:Exporter"),
    _define_core_kind("importer", "zoo:Importer"),
    _define_core_kind("command", "click:Command"),
)
