"""Finds the family that can express a model: one whose written config reads back as the same network."""

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import zoo
from zoo_plugins.families.settings import get_part_options

Config = dict[str, Any]

# Options that do not change the logits of a float32 model in evaluation mode.
IGNORED_OPTIONS = ("dropout", "balance", "float32_output")
MAX_REPORTED_DIFFERENCES = 4
FLOAT32_TOLERANCE = 2**-23  # A format may store a number in float32.


@dataclasses.dataclass
class ArchitectureMatch:
    """The result of writing a model's config in one family.

    Attributes:
        outline: The meta-device model that `config` describes.
        differences: How `outline` differs from the model. The match is exact if there are none.
        zero_biases: The addresses of biases that the family has and the model lacks.
    """

    family: zoo.Family
    config: Config
    outline: zoo.Model
    differences: list[str]
    zero_biases: list[str]

    def tensors(self, model: zoo.Model) -> dict[str, Tensor]:
        """Return the tensors to export by address, on the CPU, including the zero biases."""
        expected = self.outline.tensors()
        zeros = {address: torch.zeros(expected[address].shape, dtype=model.dtype) for address in self.zero_biases}
        return {address: tensor.detach().cpu() for address, tensor in model.tensors().items()} | zeros


@dataclasses.dataclass
class _Candidate:
    family: zoo.Family
    config: Config
    table: dict[str, Any]
    mismatch_count: int  # Of part names. It is cheap to compute, and decides which candidates are assembled.


def find_matching_architecture(
    model: zoo.Model,
    format_name: str,
    families: Iterable[str],
    convert_config: Callable[[Config], Config] = lambda config: config,
) -> ArchitectureMatch:
    """Return the family that expresses `model` exactly, preferring the one that it was loaded from.

    Args:
        format_name: The name of the output format, for messages.
        families: The model types to try, in order of preference.
        convert_config: Passes a config through the format, so that whatever the format loses is a difference. It
            raises `ZooError` if the format cannot hold the config.

    Raises:
        ZooError: If no family matches. The message names the differences from the nearest one.
    """
    _check_layer_numbering(model, format_name)
    source_types = _list_source_types(model)
    model_types = sorted(families, key=lambda model_type: model_type not in source_types)
    errors: list[str] = []
    best = None
    # The first round spares the other families' configs in the usual case.
    for attempted_types in ([name for name in model_types if name in source_types], model_types):
        candidates = _write_candidates(model, attempted_types, convert_config, errors)
        best = _select_best_match(model, candidates)
        if best is not None and not best.differences and not best.zero_biases:
            break
    if best is None or best.differences:
        reasons = errors[:1]
        if best is not None:
            differences = "; ".join(best.differences[:MAX_REPORTED_DIFFERENCES])
            reasons.append(f"Its nearest architecture is {best.config['model_type']}, which differs in: {differences}.")
        if not reasons:
            reasons = [f"It has no architecture with this model's {' and '.join(model.variant.stacks)}."]
        raise zoo.ZooError(f"{format_name} cannot express {model.variant.name}. {' '.join(reasons)}")
    if best.zero_biases:
        logging.getLogger("zoo").warning("%s has biases that the model lacks. They are written as zeros.", format_name)
    return best


class _FormatLimitError(zoo.ZooError):
    """A config that the output format cannot hold, although its family has the model's parts."""


def _check_layer_numbering(model: zoo.Model, format_name: str) -> None:
    """Raise `ZooError` if layers were removed or reordered under a part that depends on its original index."""
    stacks = model.variant.stacks.values()
    if all(list(stack.layer_indices) == list(range(stack.original_layer_count)) for stack in stacks):
        return
    for part in model.get_parts().values():
        if "layer" in part.choice.signature.injected_parameters:
            raise zoo.ZooError(
                f'{format_name} cannot express {model.variant.name}. The {part.choice.kind} "{part.choice.name}" '
                "depends on its layer index, and layers were removed or reordered."
            )


def _list_source_types(model: zoo.Model) -> Sequence[str]:
    """Return the model types that correspond to the checkpoint which `model` was loaded from."""
    source_type = model.load_report.model_type if model.load_report else None
    if source_type is None or source_type not in model.registry.list_names("family"):
        return []
    return model.registry.create_part("family", source_type).export_types or [source_type]


def _write_candidates(
    model: zoo.Model, model_types: list[str], convert_config: Callable[[Config], Config], errors: list[str]
) -> list[_Candidate]:
    """Return a candidate for each family that has a config for `model`, and append the format's errors to `errors`."""
    candidates = []
    for model_type in model_types:
        try:
            candidates.append(_write_candidate(model, model_type, convert_config))
        except _FormatLimitError as error:
            errors.append(f"As {model_type}: {error}")
        except zoo.ZooError:  # The family's config cannot hold these sizes.
            continue
    return candidates


def _write_candidate(model: zoo.Model, model_type: str, convert_config: Callable[[Config], Config]) -> _Candidate:
    family = model.registry.create_part("family", model_type)
    if family.export_types is not None:
        raise zoo.ZooError(f"{model_type} exports as {', '.join(family.export_types)}.")
    config = {"model_type": model_type} | family.write_config(model)
    table = family.read_config(config, None)
    if ("encoder" in table) != (model.encoder is not None):
        raise zoo.ZooError(f"{model_type} has other stacks.")
    mismatch_count = _count_part_mismatches(model, table)
    try:
        config = convert_config(config)
    except zoo.ZooError as error:
        raise error if mismatch_count else _FormatLimitError(str(error)) from None
    return _Candidate(family, config, family.read_config(config, None), mismatch_count)


def _count_part_mismatches(model: zoo.Model, table: dict[str, Any]) -> int:
    """Return for how many kinds `table` names a part that the model has in no layer of its first stack."""
    stack = next(iter(model.variant.stacks.values()))
    mismatch_count = 0
    for kind in ("block", "norm", "attention", "feedforward", "position"):
        part_name = table.get(kind, model.registry.catalog.defaults[kind])
        mismatch_count += all(settings[kind].name != part_name for settings in (stack.settings, *stack.layers))
    return mismatch_count


def _select_best_match(model: zoo.Model, candidates: list[_Candidate]) -> ArchitectureMatch | None:
    matches: list[ArchitectureMatch] = []
    mismatch_limit = math.inf
    for candidate in sorted(candidates, key=lambda candidate: candidate.mismatch_count):
        if candidate.mismatch_count > mismatch_limit:
            break
        try:
            outline = zoo.outline(registry=model.registry, **candidate.table)
        except zoo.ZooError:
            continue
        match = _compare_models(model, outline, candidate)
        if not match.differences and not match.zero_biases:
            return match
        matches.append(match)
        mismatch_limit = min(mismatch_limit, candidate.mismatch_count + 1)
    return min(
        matches,
        key=lambda match: (len(match.differences), 0 if match.differences else len(match.zero_biases)),
        default=None,
    )


def _compare_models(model: zoo.Model, outline: zoo.Model, candidate: _Candidate) -> ArchitectureMatch:
    actual = model.tensors()
    expected = outline.tensors()
    zero_biases = [address for address in expected if address not in actual and address.endswith(".bias")]
    differences = [*_compare_parts(model, outline), *_compare_layer_settings(model, outline)]
    if not differences:
        for address in actual | expected:
            if address not in expected:
                differences.append(f"the tensor {address}")
            elif address not in zero_biases and (
                address not in actual or actual[address].shape != expected[address].shape
            ):
                differences.append(f"the shape of {address}")
    distinct = dict.fromkeys(re.sub(r"coder\.\d+\.", "coder.*.", difference) for difference in differences)
    return ArchitectureMatch(candidate.family, candidate.config, outline, list(distinct), zero_biases)


def _compare_parts(model: zoo.Model, outline: zoo.Model) -> Iterator[str]:
    """Yield the differences between the parts at each address, except for positions."""
    actual = model.get_parts()
    expected = outline.get_parts()
    for address, part in (expected | actual).items():
        if isinstance(part, zoo.Position):
            continue
        if address not in expected:
            yield f"it has no part at {address}"
        elif address not in actual:
            yield f"it has a part at {address}"
        else:
            yield from _compare_options(part.choice, part.options, expected[address].choice, expected[address].options)


def _compare_layer_settings(model: zoo.Model, outline: zoo.Model) -> Iterator[str]:
    """Yield the differences in head sizes and positions. A layer's position may be its own or its stack's."""
    for name, stack in model.variant.stacks.items():
        expected_stack = outline.variant.stacks[name]
        pairs = list(zip(stack.layers, expected_stack.layers, strict=False))
        for actual, expected in pairs:
            if any(actual[size] != expected[size] for size in ("n_heads", "head_dim")):
                yield f"n_heads {actual['n_heads']} with head_dim {actual['head_dim']}"
        if any(side.settings["position"].cls.embed is not zoo.Position.embed for side in (stack, expected_stack)):
            pairs.append((stack.settings, expected_stack.settings))
        for actual, expected in pairs:
            position, expected_position = actual["position"], expected["position"]
            options = position.options | get_part_options(model, position)
            expected_options = expected_position.options | get_part_options(outline, expected_position)
            yield from _compare_options(position, options, expected_position, expected_options)


def _compare_options(choice: Any, options: Config, expected_choice: Any, expected_options: Config) -> Iterator[str]:
    label = f'the {choice.kind} "{choice.name}"'
    if choice.cls is not expected_choice.cls:
        yield f'{label}, where it has "{expected_choice.name}"'
        return
    for name, value in options.items():
        expected = expected_options[name]
        is_compared_elsewhere = name.endswith("bias") or isinstance(value or expected, type(choice))
        if name not in IGNORED_OPTIONS and not is_compared_elsewhere and not _are_equal(value, expected):
            yield f"{label} with {name} = {value}, where it has {expected}"


def _are_equal(actual: Any, expected: Any) -> bool:
    if dataclasses.is_dataclass(actual) and type(actual) is type(expected):
        return _are_equal(tuple(vars(actual).values()), tuple(vars(expected).values()))
    if isinstance(actual, tuple) and isinstance(expected, tuple):
        return len(actual) == len(expected) and all(map(_are_equal, actual, expected, strict=True))
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=FLOAT32_TOLERANCE)
    return actual == expected
