"""Creates a new model from a loaded one, with different variant keys."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo.acceleration.linear import accelerate_model
from zoo.checkpoint.load_plan import LoadReport, WeightLoadPlan
from zoo.checkpoint.writer import check_unedited
from zoo.config.resolve import resolve_variant
from zoo.config.settings import expand_dotted_keys
from zoo.errors import ZooError, suggest_names
from zoo.model.addresses import collect_weights
from zoo.model.assembly import assemble_model
from zoo.model.deferred_init import DeferredInitMode
from zoo.model.initialization import initialize_weights
from zoo.pretrained.model import Model
from zoo.registry.catalog import ConfigSource


def rebuild(model: Model, tensors: Mapping[str, Tensor] = {}, **overrides: Any) -> Model:
    """Return a copy of `model` with changed variant keys. It keeps each weight that still fits, as `zoo.load` does.

    Args:
        model: The model to copy. It is not changed.
        tensors: Values for tensors of the result, by address.
        **overrides: Keys of the variant, which may be dotted.

    Raises:
        ZooError: If the new variant is invalid, or if `tensors` has an address that the result lacks.
    """
    rebuilt, deferred_init = _assemble_with_overrides(model, overrides)
    _copy_matching_weights(model, rebuilt, deferred_init)
    rebuilt.to(model.device, model.dtype).eval()
    targets = rebuilt.tensors()
    for address, tensor in tensors.items():
        if address not in targets:
            raise ZooError(f'tensors: the new model has no tensor "{address}". {suggest_names(address, targets)}')
        targets[address].data = tensor.detach().clone().contiguous()
    return rebuilt


def reinitialize_model(model: Model, seed: int, **overrides: Any) -> Model:
    """Return a model with the variant of `model`, changed by `overrides`, and with random weights."""
    new_model, deferred_init = _assemble_with_overrides(model, overrides, seed)
    initialize_weights(new_model, deferred_init, seed)
    new_model.load_report = LoadReport(initialized=list(new_model.tensors()))
    return new_model.to(model.device).eval()


def initialize_from_teacher(student: Model, teacher: Model) -> Model:
    """Return a model with the variant of `student`, whose layers start from evenly spaced layers of `teacher`."""
    model, deferred_init = _assemble_with_overrides(student, {})
    for name, stack in model.variant.stacks.items():
        last_teacher_index = len(teacher.variant.stacks[name].layers) - 1
        teacher_indices = torch.linspace(0, last_teacher_index, len(stack.layers)).round().long().tolist()
        model.variant.stacks[name] = replace(stack, source_layer_indices=teacher_indices)
    _copy_matching_weights(teacher, model, deferred_init)
    return model.to(student.device, student.dtype).eval()


def replace_in_place(model: Model, replacement: Model) -> None:
    """Give `model` the contents of `replacement`, for functions that promise to change their argument."""
    vars(model).clear()
    vars(model).update(vars(replacement))


def _assemble_with_overrides(
    model: Model, overrides: Mapping[str, Any], seed: int = 0
) -> tuple[Model, DeferredInitMode]:
    check_unedited(model)
    variant = model.variant
    sources = [
        ConfigSource(variant.to_table(derived=False), variant.name),
        ConfigSource(expand_dotted_keys(overrides), "override"),
    ]
    classes = {config.name: config.cls for config in variant.iterate_part_configs() if config.plugin is None}
    new_variant = resolve_variant(variant.name, sources, model.registry, classes)
    new_model, deferred_init = assemble_model(Model, new_variant, model.registry, seed)
    accelerate_model(new_model)
    return new_model, deferred_init


def _copy_matching_weights(source: Model, target: Model, deferred_init: DeferredInitMode) -> None:
    """Fill `target` with the weights of `source` that fit, and initialize the others."""
    readers = {address: _create_reader(weight) for address, weight in collect_weights(source, tied=True).items()}
    plan = WeightLoadPlan(target, source, readers)
    initialize_weights(target, deferred_init, seed=0, supplied=plan.supplied)
    target.load_report = plan.run(source.dtype)
    if source.load_report is not None:
        target.load_report.model_type = source.load_report.model_type
    target.transforms = list(source.transforms)


def _create_reader(weight: Any) -> Callable[[], Any]:
    """Return a function that gives a tensor to copy from, or a quantized weight that the new model may keep."""
    return weight.detach if isinstance(weight, Tensor) else lambda: copy.deepcopy(weight)
