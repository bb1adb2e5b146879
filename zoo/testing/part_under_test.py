"""The part that a check receives, and the tiny model in which it runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from zoo.errors import ZooError
from zoo.interfaces.modules import LayerInputs, Part, Position
from zoo.pretrained.loading import build
from zoo.pretrained.model import Model
from zoo.registry.part_config import find_part, get_part_label, parse_part_config
from zoo.registry.registry import Registry
from zoo.registry.signature import REQUIRED, Option
from zoo.testing.assertions import ContractError
from zoo.testing.probes import SharedTensorReader

# A module may depend on its layer index, typically with a period of up to eight layers.
MODULE_LAYER_COUNT = 8
CANDIDATE_OPTION_VALUES: tuple[Any, ...] = (0.5, 2, 1.5, "a", ["a", "b"], [2], [2, 1.5], True, {})


@dataclass
class PartUnderTest:
    """The argument of every check: one part, with the means to build it and a model around it."""

    registry: Registry

    kind: str

    part: str | type
    """The part's registered name, or its class."""

    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The name under which the part's checks are reported."""
        return f'{self.kind} "{get_part_label(self.part)}"'

    @cached_property
    def part_class(self) -> Any:
        """The imported class, or for a command the `click.Command` instance."""
        if self.kind == "command":
            return self.registry.get_entry(self.kind, str(self.part)).import_part()
        return find_part(self.registry, self.kind, self.part).cls

    @cached_property
    def table(self) -> dict[str, Any]:
        """The table that selects the part in a variant.

        It holds the class's `example_options`, then `options`, and a valid value for any other required option.
        """
        table = {"type": self.part, **getattr(self.part_class, "example_options", {}), **self.options}
        signature = find_part(self.registry, self.kind, self.part).signature
        for name, option in signature.options.items():
            if option.default is REQUIRED and name not in table:
                table |= _find_valid_value(name, option)
        return table

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """The first variant keys under which the host model assembles and contains the part."""
        is_module = issubclass(self.part_class, nn.Module)
        errors = []
        for overrides in self._iterate_candidate_overrides():
            try:
                model = self.build_host_model(**overrides)
            except ZooError as error:
                errors.append(error)
                continue
            if not is_module or self.find_instances(model):
                return overrides
        if errors:
            raise errors[0]
        raise ContractError(f'No registered part has a constructor parameter "{self.kind}", so no model contains it.')

    @cached_property
    def model(self) -> Model:
        """A model that contains the part. Checks share it, so one that modifies it calls `build_model` instead."""
        return self.build_model()

    @property
    def host_variant(self) -> dict[str, Any]:
        """The variant keys of the tiny model, without the part."""
        variant = dict(self.registry.catalog.defaults["check"]["model"])
        if issubclass(self.part_class, Part):
            variant["n_layers"] = max(variant["n_layers"], MODULE_LAYER_COUNT)
        return variant

    def build_host_model(self, **overrides: Any) -> Model:
        """Return the tiny model without the part, with weights large enough that every part affects the logits."""
        model = build(registry=self.registry, **self.host_variant | overrides)
        perturb_weights(model)
        return model

    def build_model(self, **overrides: Any) -> Model:
        """Return a new tiny model that contains the part."""
        return self.build_host_model(**self.overrides | overrides)

    def create_instance(self, injected_arguments: dict[str, Any]) -> Any:
        """Return an instance of a part that is not a module of the model, such as a sampler or an optimizer."""
        return parse_part_config(self.registry, self.kind, self.table).create_part(injected_arguments)

    def find_instances(self, model: Model) -> dict[str, Part]:
        """Return the instances of the part in `model`, by address."""
        return {
            address: module
            for address, module in model.get_parts().items()
            if type(module) is self.part_class and module.choice.kind == self.kind
        }

    def _iterate_candidate_overrides(self) -> Iterator[dict[str, Any]]:
        if getattr(self.part_class, "reads_encoder", False):
            cross_block = self.registry.catalog.defaults["check"]["cross_block"]
            yield {"encoder": {}, "decoder": {"block": {"type": cross_block, "cross_attention": self.table}}}
        if issubclass(self.part_class, LayerInputs):
            yield {self.kind: self.table, "stack": SharedTensorReader}
        yield {self.kind: self.table}
        yield {"position": Position, self.kind: self.table}
        if self.kind == "block":
            yield {"encoder": {}, "decoder": {"block": self.table}}
        for parent in self._iterate_parent_parts():
            yield {self.kind: self.table, parent.kind: parent.table}

    def _iterate_parent_parts(self) -> Iterator[PartUnderTest]:
        """Yield the modules whose constructors ask for this kind, which is how a plugin's own kind enters a model."""
        for entry in self.registry.entries:
            with suppress(ZooError):
                if self.registry.get_kind(entry.kind).scope is None:
                    continue
                signature = find_part(self.registry, entry.kind, entry.name).signature
                if self.kind in signature.injected_parameters:
                    yield PartUnderTest(self.registry, entry.kind, entry.name)


class VariantUnderTest(PartUnderTest):
    """All the modules of the variant named `part`, with `options` as its overrides, on random weights."""

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """No keys, because the host model already contains the parts."""
        return {}

    @property
    def host_variant(self) -> dict[str, Any]:
        """The overrides of the variant: the tiny model's vocabulary, then the user's own."""
        tiny_variant = self.registry.catalog.defaults["check"]["model"]
        return {key: tiny_variant[key] for key in ("vocab_size", "tokenizer")} | self.options

    def build_host_model(self, **overrides: Any) -> Model:
        """Return the variant's model, with weights large enough that every part affects the logits."""
        model = build(str(self.part), registry=self.registry, **self.host_variant | overrides)
        perturb_weights(model)
        return model

    def find_instances(self, model: Model) -> dict[str, Part]:
        """Return every part of `model` by address, each before the part that contains it."""
        return dict(reversed(model.get_parts().items()))


def perturb_weights(model: Model) -> None:
    """Add seeded noise to every parameter, so that none keeps a neutral initial value such as 0 or 1."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            standard_deviation = 0.1 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=standard_deviation)


def _find_valid_value(name: str, option: Option) -> dict[str, Any]:
    for value in CANDIDATE_OPTION_VALUES:
        with suppress(ZooError):
            option.validate_value(value)
            return {name: value}
    return {}
