"""Gives the tensors of an assembled model their initial values."""

from collections.abc import Container

import psutil
import torch
from torch import nn

from zoo.errors import ZooError
from zoo.interfaces.modules import Part
from zoo.model.addresses import AddressFilter, collect_parts, collect_tensors, derive_seed, iterate_addressed_modules
from zoo.model.assembly import use_seed
from zoo.model.deferred_init import DeferredInitMode
from zoo.model.transformer import Transformer


def check_memory(model: Transformer, dtype: torch.dtype) -> None:
    """Raise `ZooError` if the parameters exceed the machine's memory. Call it before their pages are written."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    required_bytes = parameter_count * dtype.itemsize
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise ZooError(
            f"{model.variant.name} has {parameter_count:,} parameters, which take {required_bytes / 1e9:,.1f} GB, "
            f"and this machine has {total_bytes / 1e9:,.1f} GB of memory."
        )


@torch.no_grad()
def initialize_weights(
    model: Transformer,
    deferred_init: DeferredInitMode,
    seed: int,
    supplied: Container[str] = (),
    scope: AddressFilter | None = None,
) -> None:
    """Initialize the model's tensors, each from a seed that depends only on `seed` and its address.

    Args:
        model: A model from `assemble_model`.
        deferred_init: The fills that its constructors requested.
        seed: The model's seed.
        supplied: The addresses to skip, because a checkpoint is about to fill them.
        scope: Selects the addresses of the tensors and parts to initialize. Call again to initialize others.
    """
    init = model.variant["init"].create_part(model.variant.stacks["decoder"].settings)
    modules = dict(iterate_addressed_modules(model))
    for address, tensor in collect_tensors(model).items():
        if scope is not None and not scope(address):
            continue
        deferred_fill = deferred_init.pop_fill(tensor)
        if address in supplied:
            continue
        owner_address, _, name = address.rpartition(".")
        owner = modules[owner_address]
        if isinstance(owner, nn.Linear | nn.Embedding) and name == "weight" and tensor.requires_grad:
            fill_weight = init.linear if isinstance(owner, nn.Linear) else init.embedding
            fill_weight(tensor, address, torch.Generator().manual_seed(derive_seed(seed, address)))
        elif deferred_fill is None:
            continue
        elif isinstance(owner, nn.Linear) and name == "bias":
            tensor.zero_()
        else:
            with use_seed(seed, address):
                deferred_fill()

    for address, part in reversed(collect_parts(model).items()):  # inner parts first
        if isinstance(part, Part) and (scope is None or scope(address)):
            with use_seed(seed, address, "init_weights"):
                part.init_weights()
