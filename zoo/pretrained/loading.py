"""`zoo.build`, `zoo.load` and `zoo.outline`: from a name to a variant, an assembled model and its weights."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch

from zoo.errors import ZooError
from zoo.hardware import resolve_device, resolve_dtype
from zoo.model.assembly import build_meta_model
from zoo.pretrained.deferred_model import DeferredModel, defer_initialization, defer_loading
from zoo.pretrained.model import Model
from zoo.pretrained.resolver import ModelResolver, RegistrySource, resolve_registry
from zoo.registry.registry import PluginSource

logger = logging.getLogger("zoo")


def build(
    model: str | Path | None = None,
    /,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **overrides: Any,
) -> Model:
    """Return a model with randomly initialized weights, in eval mode.

    Args:
        model: Anything that `load` accepts. With None, `overrides` describe the whole variant.
        seed: Determines the initial weights.
        device: The device of the model.
        dtype: The type of the parameters and activations.
        registry: A `Registry`, or a file with more variants.
        plugins: Plugin files or modules that need not be installed.
        **overrides: Keys of the variant, which may be dotted.

    Raises:
        ZooError: If the variant is invalid, or if its weights would not fit in memory.
    """
    device = resolve_device(device)
    dtype = resolve_dtype(dtype)
    resolver = ModelResolver(model, overrides, resolve_registry(registry, plugins))
    return defer_initialization(resolver, seed).materialize_model(device, dtype)


def load(
    model: str | Path,
    /,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    weight_dtype: Literal["auto"] | None = None,
    allow_pickle: bool = False,
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **overrides: Any,
) -> Model:
    """Return a pretrained model, in eval mode. Its `load_report` says what became of each tensor.

    Args:
        model: The name of a variant, a hub id, a directory, or a file that an importer reads, such as GGUF.
        seed: Determines the initial values of the tensors that the checkpoint does not supply.
        device: The device of the model.
        dtype: The type of the parameters and activations.
        weight_dtype: With "auto", linear and embedding matrices that are stored in 16 bits stay so, which halves
            their memory and gives the same results. They are read-only. It applies to float32 on a CPU.
        allow_pickle: Whether to read weights that exist only as a pickle. No code in it is run.
        registry: A `Registry`, or a file with more variants.
        plugins: Plugin files or modules that need not be installed.
        **overrides: Keys of the variant, which swap parts and sizes. Each tensor that still fits is kept.

    Raises:
        ZooError: If the model cannot be found, or if its checkpoint does not match its config.
    """
    device = resolve_device(device)
    dtype = resolve_dtype(dtype)
    if weight_dtype not in ("auto", None):
        raise ZooError(f'weight_dtype must be "auto" or None, got {weight_dtype!r}. To convert the weights, set dtype.')
    keep_stored_dtype = weight_dtype == "auto" and device.type == "cpu" and dtype == torch.float32
    resolver = ModelResolver(model, overrides, resolve_registry(registry, plugins))
    if resolver.weights:
        deferred_model = defer_loading(resolver, seed, dtype, allow_pickle, keep_stored_dtype)
    else:
        deferred_model = defer_initialization(resolver, seed)
        logger.warning("%s has no weights, so it runs on random ones and its output is noise.", resolver.name)
    return deferred_model.materialize_model(device, dtype)


def load_deferred(
    model: str | Path,
    /,
    *,
    from_scratch: bool = False,
    seed: int = 0,
    allow_pickle: bool = False,
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **overrides: Any,
) -> DeferredModel:
    """Like `load` in float32 on the CPU, or `build` with `from_scratch`, but no weight has a value yet."""
    resolver = ModelResolver(model, overrides, resolve_registry(registry, plugins))
    if from_scratch or not resolver.weights:
        return defer_initialization(resolver, seed)
    return defer_loading(resolver, seed, torch.float32, allow_pickle)


def outline(
    model: str | Path | None = None,
    /,
    *,
    registry: RegistrySource = None,
    plugins: Iterable[PluginSource] = (),
    **overrides: Any,
) -> Model:
    """Return the model on the meta device: its variant, structure and shapes, with no memory for weights.

    The arguments are those of `build`. No weights are downloaded, unless they are in one file with the config.
    """
    resolver = ModelResolver(model, overrides, resolve_registry(registry, plugins))
    return build_meta_model(Model, resolver.resolve_declared_variant(), resolver.registry).eval()


def ensure_model(model: Model | str | Path) -> Model:
    """Return `model` itself if it is a `Model`, and otherwise load it."""
    return model if isinstance(model, Model) else load(model)
