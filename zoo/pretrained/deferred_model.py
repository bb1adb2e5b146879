"""Assembles a model and plans its weights, so that their values can be set afterwards, all at once or in parts."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.acceleration.linear import accelerate_model
from zoo.checkpoint.load_plan import LoadReport, WeightLoadPlan
from zoo.checkpoint.weights import read_weights
from zoo.config.variant import Variant
from zoo.errors import ZooError
from zoo.hardware import prefer_huge_pages
from zoo.model.addresses import iterate_addressed_modules
from zoo.model.assembly import assemble_model, build_meta_model
from zoo.model.deferred_init import DeferredInitMode
from zoo.model.initialization import check_memory, initialize_weights
from zoo.pretrained.model import Model
from zoo.pretrained.resolver import ModelResolver
from zoo.quantization.compact_weight import CompactWeight
from zoo.registry.plugins import is_same_package

NON_NETWORK_KEYS = ("tokenizer", "generation", "training", "chat_template")


class DeferredModel(NamedTuple):
    """A model whose variant, transforms and load report are set, and whose weights take no memory yet."""

    model: Model
    fill_weights: Callable[[Callable[[str], bool] | None], None]
    """Sets the tensors whose addresses its argument accepts, or all with None. Each is read from disk only then."""

    def materialize_model(self, device: torch.device, dtype: torch.dtype) -> Model:
        """Set all weights, and return the model in eval mode."""
        self.fill_weights(None)
        return self.model.to(device, dtype).eval()


def defer_initialization(resolver: ModelResolver, seed: int) -> DeferredModel:
    """Plan random weights. They are drawn in float32, so that a seed gives the same model in every dtype."""
    model, deferred_init = _assemble_accelerated_model(resolver.resolve_declared_variant(), resolver, seed)
    check_memory(model, torch.float32)
    model.load_report = LoadReport(initialized=list(model.tensors()))
    return DeferredModel(model, partial(initialize_weights, model, deferred_init, seed, ()))


def defer_loading(
    resolver: ModelResolver, seed: int, dtype: torch.dtype, allow_pickle: bool, keep_stored_dtype: bool = False
) -> DeferredModel:
    """Plan the checkpoint's weights, and log how the model will differ from the checkpoint."""
    # Assembling the declared variant first reports a wrong override before anything is downloaded.
    declared_variant = resolver.resolve_declared_variant()
    model, deferred_init = _assemble_accelerated_model(declared_variant, resolver, seed)
    variant = resolver.resolve_with_checkpoint()
    if variant.stacks != declared_variant.stacks:
        model, deferred_init = _assemble_accelerated_model(variant, resolver, seed)
    model.variant = variant
    checkpoint = resolver.checkpoint
    _check_hidden_parts(resolver)
    if any(transform["type"] == "quantized" for transform in checkpoint.transforms):
        check_memory(model, torch.int8)
    else:
        check_memory(model, torch.bfloat16 if keep_stored_dtype else dtype)

    checkpoint_model = model
    if not _has_checkpoint_network(model, resolver):
        checkpoint_model = build_meta_model(Model, resolver.checkpoint_variant, resolver.registry)
    weights = read_weights(checkpoint, checkpoint_model, allow_pickle)
    plan = WeightLoadPlan(model, checkpoint_model, weights.tensors)
    model.transforms = weights.transforms
    model.load_report = report = plan.report
    report.model_type = checkpoint.model_type
    report.skipped = weights.skipped_names
    report.notes += checkpoint.notes
    if _has_different_token_ids(model, resolver):
        tokenizer_name = variant["tokenizer"].name
        report.notes.append(f'the tokenizer "{tokenizer_name}" gives other ids than the weights were trained on')
    for warning in report.list_warnings():
        logging.getLogger("zoo").warning("%s: %s", resolver.name, warning)

    can_keep_mapping = checkpoint.files.is_immutable and not weights.unmerged_sources

    def fill_weights(scope: Callable[[str], bool] | None) -> None:
        initialize_weights(model, deferred_init, seed, plan.supplied, scope)
        adopt_weight = partial(_adopt_stored_matrix, _list_matrix_addresses(model), can_keep_mapping)
        plan.run(dtype, scope, adopt_weight if keep_stored_dtype else None)

    return DeferredModel(model, fill_weights)


def _assemble_accelerated_model(variant: Variant, resolver: ModelResolver, seed: int) -> tuple[Model, DeferredInitMode]:
    try:
        model, deferred_init = assemble_model(Model, variant, resolver.registry, seed)
    except ZooError:  # If an allocation failed, report the size of the model instead.
        check_memory(build_meta_model(Model, variant, resolver.registry), torch.float32)
        raise
    accelerate_model(model)
    return model, deferred_init


def _check_hidden_parts(resolver: ModelResolver) -> None:
    """Raise `ZooError` if the checkpoint means a built-in part, and a plugin has registered the same name."""
    checkpoint = resolver.checkpoint
    intended_plugins = list(checkpoint.plugins)
    if checkpoint.model_type is not None:
        intended_plugins.append(resolver.registry.get_entry("family", checkpoint.model_type).plugin or "")
    for config in resolver.checkpoint_variant.iterate_part_configs():
        if config.plugin is None or not resolver.registry.is_builtin_hidden(config.kind, config.name):
            continue
        if not any(is_same_package(config.plugin, plugin_name) for plugin_name in intended_plugins):
            raise ZooError(
                f'{resolver.name} needs the built-in {config.kind} "{config.name}", which the plugin {config.plugin} '
                f"hides. Load it without that plugin (--disable-plugin {config.plugin})."
            )


def _list_matrix_addresses(model: Model) -> set[str]:
    modules = iterate_addressed_modules(model)
    return {f"{address}.weight" for address, module in modules if isinstance(module, nn.Linear | nn.Embedding)}


def _adopt_stored_matrix(
    matrix_addresses: set[str], can_keep_mapping: bool, address: str, source: object
) -> nn.Parameter | None:
    """Return a parameter with the dtype of `source`, or None to have `source` copied into the model as usual.

    `source` may be a mapping of its file. It is used without a copy only if that file cannot be rewritten.
    """
    if address not in matrix_addresses or not isinstance(source, Tensor):
        return None
    is_usable_in_place = can_keep_mapping and source.is_contiguous() and source.data_ptr() % source.itemsize == 0
    if source.dtype == torch.float32 and is_usable_in_place:
        return nn.Parameter(source)
    if source.dtype not in (torch.bfloat16, torch.float16):
        return None
    if is_usable_in_place:
        return CompactWeight.create_parameter(source)
    matrix = torch.empty(source.shape, dtype=source.dtype)
    prefer_huge_pages(matrix)
    return CompactWeight.create_parameter(matrix.copy_(source))


def _has_checkpoint_network(model: Model, resolver: ModelResolver) -> bool:
    """Return whether no override has changed the checkpoint's layers, parts or sizes."""
    for stack in model.variant.stacks.values():
        if stack.source_layer_indices != list(range(len(stack.source_layer_indices))):
            return False
    return all(key.startswith(NON_NETWORK_KEYS) for key in model.variant.compute_diff(resolver.checkpoint_variant))


def _has_different_token_ids(model: Model, resolver: ModelResolver) -> bool:
    checkpoint_config = resolver.checkpoint_variant["tokenizer"]
    if model.variant["tokenizer"] == checkpoint_config:
        return False
    # A plugin's variant that names both the weights and a tokenizer is trusted to pair them correctly.
    trusted_labels = [source.label for source in resolver.sources if source.plugin and source.table.get("weights")]
    if model.variant.origins["tokenizer"] in trusted_labels:
        return False
    checkpoint_tokenizer = checkpoint_config.create_part(resolver.checkpoint_variant.stacks["decoder"].settings)
    return checkpoint_tokenizer.reads_text and checkpoint_tokenizer.fingerprint() != model.tokenizer.fingerprint()
