"""Loads a checkpoint's tensors into a model that may have different parts, and reports what did not match."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo.checkpoint.tensors import LazyTensors
from zoo.errors import ZooError
from zoo.interfaces.modules import Part
from zoo.kernels.transpose import copy_tensor
from zoo.model.addresses import (
    AddressFilter,
    collect_parts,
    collect_tensors,
    collect_weights,
    iterate_addressed_modules,
    parse_layer_address,
)
from zoo.model.transformer import Transformer
from zoo.quantization.packed import Packed

type WeightAdopter = Callable[[str, Any], nn.Parameter | nn.Module | None]


@dataclass
class LoadReport:
    """What happened to each tensor when a model was loaded. Tensors are named by address."""

    loaded: list[str] = field(default_factory=list)
    """The model's tensors that came from the checkpoint."""

    initialized: list[str] = field(default_factory=list)
    """The model's tensors that the checkpoint did not supply (missing keys)."""

    dropped: list[str] = field(default_factory=list)
    """The checkpoint's tensors that the model does not have (unexpected keys)."""

    notes: list[str] = field(default_factory=list)
    """Differences from the checkpoint that the lists do not show."""

    skipped: list[str] = field(default_factory=list)
    """The checkpoint's tensors outside the text model, such as a vision encoder's, by their stored names."""

    model_type: str | None = None
    """The family that read the checkpoint, if it was not in gpt-zoo's own format."""

    def list_warnings(self) -> list[str]:
        """Return one message for each way in which the model differs from the checkpoint."""
        warnings = []
        if self.initialized:
            warnings.append(f"newly initialized: {_summarize_addresses(self.initialized)}")
        if self.dropped:
            warnings.append(f"dropped from the checkpoint: {_summarize_addresses(self.dropped)}")
        if self.skipped:
            prefixes = (".".join(name.split(".")[:2]) for name in self.skipped)
            warnings.append(f"skipped, as not part of the text model: {_format_counts(prefixes)}")
        return warnings + self.notes

    def __str__(self) -> str:
        return "\n".join([f"{len(self.loaded)} tensors loaded", *self.list_warnings()])


class WeightLoadPlan:
    """Matches tensors by address before any is read, so that only those without a source need to be initialized.

    Attributes:
        supplied: The addresses of the tensors that the checkpoint fills completely.
        report: What `run` returns.
    """

    def __init__(self, model: Transformer, checkpoint_model: Transformer, tensors: LazyTensors) -> None:
        """`checkpoint_model` has the checkpoint's structure, and may be on the meta device."""
        self.model = model
        self.checkpoint_model = checkpoint_model
        self.report = LoadReport()
        self.supplied: set[str] = set()
        self._targets = collect_tensors(model)
        self._sources: LazyTensors = {}
        self._vocabulary_addresses: set[str] = set()  # the resized tensors that have one row per token id

        shapes = {address: weight.shape for address, weight in collect_weights(checkpoint_model, tied=True).items()}
        consumed_addresses = self._convert_swapped_parts(tensors, shapes)
        for address in self._targets:
            source_address = self._get_source_address(address)
            if address not in self._sources and source_address in shapes and source_address not in consumed_addresses:
                self._match_tensor(address, tensors[source_address], shapes[source_address])

        consumed_addresses |= {self._get_source_address(address) for address in self._sources}
        self.report.loaded = [address for address in self._targets if address in self._sources]
        self.report.initialized = [address for address in self._targets if address not in self._sources]
        self.report.dropped = [
            address for address in collect_weights(checkpoint_model) if address not in consumed_addresses
        ]
        self.report.notes += self._list_head_count_notes()

    @torch.no_grad()
    def run(
        self, dtype: torch.dtype, scope: AddressFilter | None = None, adopt_weight: WeightAdopter | None = None
    ) -> LoadReport:
        """Read the planned tensors into the model, and return the report.

        Args:
            dtype: The type of the floating-point tensors.
            scope: Selects the addresses to load. Call `run` again to load others.
            adopt_weight: Called as `(address, source)` for each supplied `weight`. A result other than None replaces
                the model's weight, and `source` is not copied.
        """
        # The plan releases its targets, so that a caller can shard or move them.
        addresses = [address for address in self._targets if scope is None or scope(address)]
        targets = {address: self._targets.pop(address) for address in addresses}
        replacements: dict[str, nn.Parameter | nn.Module] = {}
        # The largest tensors go first, so that their temporary copies exist while the others take no memory yet.
        for address, target in sorted(targets.items(), key=lambda item: -item[1].numel()):
            if address not in self._sources:
                continue
            source = self._sources[address]()
            if address not in self.supplied:
                self._copy_common_rows(address, target, source)
                continue
            replacement = adopt_weight(address, source) if adopt_weight and address.endswith(".weight") else None
            if replacement is not None:
                replacements[address] = replacement
            elif isinstance(source, Packed):
                replacements[address] = source.to(dtype)
            else:
                if target.is_floating_point() and target.dtype != dtype:
                    target.data = torch.empty_like(target, dtype=dtype)
                copy_tensor(target, source)
        self.model.set_weights(replacements)
        return self.report

    def _get_source_address(self, address: str) -> str:
        """Return the checkpoint's address for the model's `address`. They differ after `keep_layers`."""
        layer_address = parse_layer_address(address)
        if layer_address is None:
            return address
        stack, layer_index, suffix = layer_address
        return f"{stack}.{self.model.variant.stacks[stack].source_layer_indices[layer_index]}.{suffix}"

    def _match_tensor(self, address: str, read_source: Callable[[], Any], source_shape: torch.Size) -> None:
        shape = self._targets[address].shape
        if source_shape == shape:
            self._sources[address] = read_source
            self.supplied.add(address)
            return
        if not shape or not source_shape or source_shape[1:] != shape[1:]:
            return
        if self._has_row_per_token(address, source_shape[0]):
            self._vocabulary_addresses.add(address)
        elif not self._is_lookup_table(address):
            return
        self._sources[address] = read_source
        self.report.notes.append(self._describe_resize(address, source_shape[0], shape[0]))

    def _has_row_per_token(self, address: str, source_row_count: int) -> bool:
        row_counts = (source_row_count, len(self._targets[address]))
        return row_counts == (self.checkpoint_model.variant["vocab_size"], self.model.variant["vocab_size"])

    def _is_lookup_table(self, address: str) -> bool:
        """Return whether each row of a tensor keeps its meaning when the number of rows changes."""
        owner = dict(iterate_addressed_modules(self.model))[address.rpartition(".")[0]]
        is_position_table = address.split(".")[1] == "position" and self._targets[address].ndim == 2
        return isinstance(owner, nn.Embedding) or owner is self.model.head.out or is_position_table

    def _describe_resize(self, address: str, source_row_count: int, row_count: int) -> str:
        if row_count < source_row_count:
            return f"{address} keeps the first {row_count:,} of the checkpoint's {source_row_count:,} rows"
        added_rows = f"{row_count - source_row_count:,} more"
        if address in self._vocabulary_addresses:
            added_rows += " to their mean"
        return f"{address} keeps the checkpoint's {source_row_count:,} rows, and initializes {added_rows}"

    def _copy_common_rows(self, address: str, target: Tensor, source: Tensor | Packed) -> None:
        rows = source.dequantize_rows() if isinstance(source, Packed) else source
        common_count = min(len(target), len(rows))
        target[:common_count] = rows[:common_count]
        if address in self._vocabulary_addresses and target.is_floating_point():
            # A new token then has the mean logit, so it leaves the other tokens' probabilities almost unchanged.
            target[common_count:] = target[:common_count].mean(dim=0, dtype=torch.float32)

    def _convert_swapped_parts(self, tensors: LazyTensors, shapes: dict[str, torch.Size]) -> set[str]:
        """Plan the tensors that swapped parts convert with `adopt`. Return the checkpoint addresses they consumed."""
        consumed_addresses: set[str] = set()
        checkpoint_parts = collect_parts(self.checkpoint_model)
        for address, part in collect_parts(self.model).items():
            source_address = self._get_source_address(address)
            if type(part).adopt is Part.adopt or source_address not in checkpoint_parts:
                continue
            source_shapes = _select_children(source_address, shapes)
            target_shapes = {name: target.shape for name, target in _select_children(address, self._targets).items()}
            if type(checkpoint_parts[source_address]) is type(part) and source_shapes == target_shapes:
                continue

            old_tensors = {name: torch.clone(tensors[f"{source_address}.{name}"]()).float() for name in source_shapes}
            new_tensors = part.adopt(dict(old_tensors))
            for name, tensor in new_tensors.items():
                if target_shapes.get(name) == tensor.shape:
                    self._sources[f"{address}.{name}"] = tensor.clone
                    self.supplied.add(f"{address}.{name}")
                elif old_tensors.get(name) is not tensor:
                    raise ZooError(
                        f"{type(part).__name__}.adopt returned {name} with shape {list(tensor.shape)}, "
                        "and the part has no such tensor."
                    )
            consumed_addresses |= {f"{source_address}.{name}" for name in old_tensors if name not in new_tensors}
        return consumed_addresses

    def _list_head_count_notes(self) -> list[str]:
        """Report a changed `n_heads`, which keeps every shape but changes what the weights compute."""
        notes = []
        for name, stack in self.model.variant.stacks.items():
            checkpoint_stack = self.checkpoint_model.variant.stacks.get(name)
            for layer, source_index in zip(stack.layers, stack.source_layer_indices, strict=True):
                if checkpoint_stack is None or source_index >= len(checkpoint_stack.layers):
                    continue
                trained_count = checkpoint_stack.layers[source_index]["n_heads"]
                if trained_count != layer["n_heads"]:
                    notes.append(f"n_heads is {layer['n_heads']}, and the weights were trained with {trained_count}")
        return list(dict.fromkeys(notes))


def _select_children[T](parent_address: str, by_address: dict[str, T]) -> dict[str, T]:
    """Return the entries below `parent_address`, keyed by the rest of their address."""
    prefix = f"{parent_address}."
    return {address.removeprefix(prefix): value for address, value in by_address.items() if address.startswith(prefix)}


def _summarize_addresses(addresses: list[str]) -> str:
    return _format_counts(re.sub(r"^(\w+)\.\d+\.", r"\1.*.", address) for address in addresses)


def _format_counts(names: Iterable[str]) -> str:
    return ", ".join(f"{name} (×{count})" if count > 1 else name for name, count in Counter(names).items())
