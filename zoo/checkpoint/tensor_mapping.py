"""Matches a checkpoint's stored tensors to a model's addresses, strictly."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from zoo.checkpoint.tensors import LazyTensors
from zoo.errors import ZooError, add_error_context, format_truncated_list
from zoo.interfaces.formats import Family, Stored
from zoo.model.addresses import collect_tensors
from zoo.model.transformer import Transformer
from zoo.quantization.serialization import join_packed_tensors


def list_skipped_names(names: Iterable[str], family: Family) -> list[str]:
    """Return the stored names that are not part of the text model, such as those of a vision encoder."""
    return [name for name in names if _matches_any(name, family.skipped)]


def map_tensors_to_addresses(tensors: LazyTensors, family: Family, model: Transformer, location: str) -> LazyTensors:
    """Return a reader for each address of `model`, tied ones included.

    Args:
        tensors: The checkpoint's tensors, by stored name.
        family: Says under which names and in which layout each address is stored.
        model: The checkpoint's own variant. Only its shapes are used.
        location: The checkpoint's name in error messages.

    Raises:
        ZooError: If a tensor is missing or unexpected. A reader raises it if its tensor has the wrong shape.
    """
    targets = collect_tensors(model, tied=True)
    address_by_id = {id(tensor): address for address, tensor in collect_tensors(model).items()}
    primary_addresses = {address: address_by_id[id(tensor)] for address, tensor in targets.items()}

    def get_keys(layout: Stored) -> list[str]:
        return [name.removeprefix(family.prefix) for name in layout.names]

    with add_error_context(location):
        tensors = _normalize_names(tensors, family)
        tensors = join_packed_tensors(tensors, {address: target.shape for address, target in targets.items()})
        layouts = {address: family.stored(address, model) for address in targets}
        for address, layout in layouts.items():
            if layout.alternative and get_keys(layout)[0] not in tensors and get_keys(layout.alternative)[0] in tensors:
                layouts[address] = layout.alternative

        for alias, name in family.aliases.items():
            _merge_alias(tensors, alias.removeprefix(family.prefix), name.removeprefix(family.prefix))
        for address, primary_address in primary_addresses.items():
            _merge_alias(tensors, get_keys(layouts[address])[0], get_keys(layouts[primary_address])[0])
        for address, layout in layouts.items():
            if layout.zeros and get_keys(layout)[0] not in tensors:
                zeros = family.build_state_dict({address: torch.zeros(targets[address].shape)}, model)
                tensors[get_keys(layout)[0]] = zeros[layout.names[0]].clone

        required_keys = [key for address in address_by_id.values() for key in get_keys(layouts[address])]
        _check_keys(tensors, required_keys, family)

    readers: LazyTensors = {}
    for address, primary_address in primary_addresses.items():
        layout = layouts[primary_address]
        sources = [tensors[key] for key in get_keys(layout)]
        readers[address] = partial(_read_tensor, layout, sources, targets[address].shape, location)
    return readers


def _normalize_names(tensors: LazyTensors, family: Family) -> LazyTensors:
    original_names: dict[str, str] = {}
    for name in tensors:
        if _matches_any(name, family.skipped):
            continue
        key = family.rename_tensor(name).removeprefix(family.prefix)
        if key in original_names:
            raise ZooError(f"the checkpoint has both {original_names[key]} and {name}, which name the same tensor.")
        original_names[key] = name
    return {key: tensors[name] for key, name in original_names.items()}


def _merge_alias(tensors: LazyTensors, alias: str, name: str) -> None:
    """A tied tensor may be stored under any one of its names, or under several if the copies are equal."""
    if alias == name or alias not in tensors:
        return
    read_copy = tensors.pop(alias)
    if name not in tensors:
        tensors[name] = read_copy
    elif not torch.equal(tensors[name](), read_copy()):
        raise ZooError(f"{alias} and {name} are tied in the config, and differ in the checkpoint.")


def _check_keys(tensors: Mapping[str, object], required_keys: list[str], family: Family) -> None:
    if missing_keys := [key for key in dict.fromkeys(required_keys) if key not in tensors]:
        raise ZooError(f"the checkpoint lacks {format_truncated_list(missing_keys)}.")
    optional_patterns = [pattern.removeprefix(family.prefix) for pattern in family.optional]
    extra_keys = sorted(tensors.keys() - set(required_keys))
    if unexpected_keys := [key for key in extra_keys if not _matches_any(key, optional_patterns)]:
        raise ZooError(f"the checkpoint holds {format_truncated_list(unexpected_keys)}, which its config does not use.")


def _read_tensor(layout: Stored, sources: list[Callable[[], Tensor]], shape: torch.Size, location: str) -> Tensor:
    stored_tensors = [read_source() for read_source in sources]
    try:
        tensor = layout.read(stored_tensors)
        if tensor.shape == shape:
            return tensor
    except RuntimeError:
        pass
    shapes = [f"{name} is {list(stored.shape)}" for name, stored in zip(layout.names, stored_tensors, strict=True)]
    raise ZooError(f"{location}: {', '.join(shapes)}, which does not give the shape {list(shape)} of its config.")


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
