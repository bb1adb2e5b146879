"""The ways in which checkpoints lay out tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

import zoo
from zoo.plugin_api import Fragment


@dataclass(frozen=True)
class TensorSite:
    """One tensor of a model, with what a layout needs to know about it.

    Attributes:
        shape: The tensor's shape in the model.
        indices: The numbers that the stars of its address pattern matched: the layer's, then the expert's.
        parts: The parts that contain it, innermost first.
        prefix: The start of its name in the checkpoint, such as "model.".
        suffix: The end of that name: ".weight", ".bias" or nothing.
    """

    shape: tuple[int, ...]
    indices: tuple[int, ...]
    parts: Sequence[Any]
    prefix: str
    suffix: str

    def format_name(self, pattern: str) -> str:
        """Return the checkpoint's name for `pattern`, with its stars replaced by `indices`."""
        return self.prefix + pattern.replace("*", "{}").format(*self.indices) + self.suffix


class Layout:
    """A tensor that is stored under `name`, as the model holds it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        """Return how the checkpoint stores the tensor at `site`."""
        return zoo.Stored([site.format_name(self.name)])


class Transposed(Layout):
    """A linear weight that is stored as `[in_features, out_features]` (GPT-2)."""

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        return zoo.Stored([site.format_name(self.name)], lambda tensors: tensors[0].t(), lambda tensor: [tensor.t()])


class ByHead(Layout):
    """One matrix with the first head's q, k and v rows, then the second head's, and so on (GPT-NeoX, BLOOM)."""

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        head_count = site.parts[0].n_heads
        return zoo.Stored(
            [site.format_name(self.name)],
            lambda tensors: _swap_row_groups(tensors[0], head_count, 3),
            lambda tensor: [_swap_row_groups(tensor, 3, head_count)],
        )


class Joined(Layout):
    """Separate projections, such as q, k and v, whose rows the model holds one after another in one matrix.

    The rows are divided by the attention's head counts if it has them, and otherwise equally. An attention with fewer
    projections than `pieces` takes the first ones.
    """

    def __init__(self, *pieces: str | Layout) -> None:
        self.pieces = [to_layout(piece) for piece in pieces]

    def get_row_ratios(self, part: Any) -> Sequence[int]:
        """Return numbers that are proportional to the row counts of the pieces."""
        if hasattr(part, "get_head_counts"):
            return part.get_head_counts()
        if len(self.pieces) == 3:
            return [part.n_heads, part.n_kv_heads, part.n_kv_heads]
        return [1] * len(self.pieces)

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        ratios = self.get_row_ratios(site.parts[0])
        row_counts = [site.shape[0] * ratio // sum(ratios) for ratio in ratios]
        pieces = [
            layout.locate_tensor(replace(site, shape=(row_count, *site.shape[1:])))
            for layout, row_count in zip(self.pieces, row_counts, strict=False)
        ]

        def join_rows(tensors: list[Tensor]) -> Tensor:
            rows = [piece.read([tensor]) for piece, tensor in zip(pieces, tensors, strict=True)]
            if [len(tensor) for tensor in rows] != row_counts:
                raise RuntimeError(f"expected the row counts {row_counts}")
            return torch.cat(rows)

        def split_rows(tensor: Tensor) -> list[Tensor | Fragment]:
            return [piece.write(rows)[0] for piece, rows in zip(pieces, tensor.split(row_counts), strict=True)]

        return zoo.Stored([piece.names[0] for piece in pieces], join_rows, split_rows)


@dataclass
class Fused(Layout):
    """A region of a checkpoint tensor that also holds other tensors of the model.

    Attributes:
        name: The checkpoint tensor.
        index: Which of `count` equal shares of the rows this is: 0 for the gate in `gate_up_proj`.
        count: The number of shares.
        interleave: Whether the shares alternate by "row" or by attention "head", instead of being contiguous.
        stacked: Whether the checkpoint tensor has a leading dimension with one entry per expert.
        transposed: Whether matrices are stored as `[in_features, out_features]`.
    """

    name: str
    index: int = 0
    count: int = 1
    interleave: Literal["row", "head"] | None = None
    stacked: bool = False
    transposed: bool = False

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        group_count = 1
        if self.interleave:
            group_count = site.shape[0] if self.interleave == "row" else site.parts[0].n_heads
        shape = (self.count * site.shape[0], *site.shape[1:])
        if self.transposed:
            shape = shape[::-1]
        if self.stacked:
            shape = (site.parts[1].n_experts, *shape)

        def select_region(tensor: Tensor) -> Tensor:
            if tensor.shape != shape:
                raise RuntimeError(f"expected the shape {shape}")
            if self.stacked:
                tensor = tensor[site.indices[-1]]
            if self.transposed:
                tensor = tensor.t()
            return tensor.unflatten(0, (group_count, self.count, -1))[:, self.index]

        return zoo.Stored(
            [site.format_name(self.name)],
            lambda tensors: select_region(tensors[0]).flatten(0, 1),
            lambda tensor: [Fragment(tensor, shape, select_region)],
        )


class ByPart(Layout):
    """Selects a layout by the registered name of the part that contains the tensor: `ByPart(mlp=..., gated=...)`."""

    def __init__(self, **layouts: str | Layout) -> None:
        self.layouts = layouts

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        choice = site.parts[0].choice
        if choice.name not in self.layouts:
            raise zoo.ZooError(f'this model type has no tensor names for the {choice.kind} "{choice.name}".')
        return to_layout(self.layouts[choice.name]).locate_tensor(site)


Tensors = dict[str, str | Layout]


def to_layout(entry: str | Layout) -> Layout:
    """Return the layout for an entry of a `tensors` table."""
    return Layout(entry) if isinstance(entry, str) else entry


def join_projections(module: str, names: str = "q_proj k_proj v_proj") -> Joined:
    """Return the layout of the projections `names` inside the checkpoint's `module`."""
    return Joined(*(f"{module}.{name}" for name in names.split()))


def map_gated_mlp(address: str, module: str, names: str = "gate_proj up_proj down_proj") -> Tensors:
    """Return the `tensors` entries of the gated MLP at `address`. `names` are in the order gate, up, down."""
    layers = dict(zip(("gate", "up", "down"), names.split(), strict=True))
    return {f"{address}.{layer}": f"{module}.{name}" for layer, name in layers.items()}


def map_stacked_experts(gate_up_name: str, down_name: str, address: str = "decoder.*.feedforward.0") -> Tensors:
    """Return the `tensors` entries of experts that are stored as two tensors `[n_experts, rows, columns]`."""
    return {
        f"{address}.expert.*.gate.weight": Fused(gate_up_name, 0, 2, stacked=True),
        f"{address}.expert.*.up.weight": Fused(gate_up_name, 1, 2, stacked=True),
        f"{address}.expert.*.down.weight": Fused(down_name, stacked=True),
    }


def _swap_row_groups(tensor: Tensor, outer_count: int, inner_count: int) -> Tensor:
    return tensor.unflatten(0, (outer_count, inner_count, -1)).transpose(0, 1).flatten(0, 2)
