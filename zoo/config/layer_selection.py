"""The keys of a `layers` table, such as "3", "0-3", "3::4" or "0,8-11"."""

import re
from dataclasses import dataclass
from itertools import groupby

from zoo.config.keys import MAX_LAYERS
from zoo.errors import ZooError

RANGE_PATTERN = re.compile(r"([0-9]{1,9})\s*(?:-\s*([0-9]{1,9}))?")
SLICE_BOUND_PATTERN = r"\s*(-?[0-9]{1,9})?\s*"
SLICE_PATTERN = re.compile(f"{SLICE_BOUND_PATTERN}:{SLICE_BOUND_PATTERN}(?::{SLICE_BOUND_PATTERN})?")


@dataclass(frozen=True)
class LayerSelection:
    """Explicit layer indices, which must exist, and Python slices, which adapt to the number of layers."""

    indices: frozenset[int]
    slices: tuple[slice, ...]

    def list_indices(self, layer_count: int) -> set[int]:
        """Return the selected indices below `layer_count`."""
        layers = range(layer_count)
        sliced = {index for layer_slice in self.slices for index in layers[layer_slice]}
        return sliced | {index for index in self.indices if index < layer_count}


def parse_layer_selection(text: str) -> LayerSelection:
    """Parse comma-separated indices, inclusive ranges and slices. Raises `ZooError` for anything else."""
    indices: set[int] = set()
    slices: list[slice] = []
    for item in text.split(","):
        if range_match := RANGE_PATTERN.fullmatch(item.strip()):
            first = int(range_match[1])
            last = int(range_match[2] or first)
            if not first <= last < MAX_LAYERS:
                raise ZooError(f'a range of layers must ascend and stay below {MAX_LAYERS}, got "{item}".')
            indices.update(range(first, last + 1))
        elif slice_match := SLICE_PATTERN.fullmatch(item):
            start, stop, step = (None if bound is None else int(bound) for bound in slice_match.groups())
            if step == 0:
                raise ZooError(f'the step of a slice must not be 0, got "{item}".')
            slices.append(slice(start, stop, step))
        else:
            raise ZooError(f'name layers as "3", "0-3", "3::4" or "0,2,8-11", got "{text}".')
    return LayerSelection(frozenset(indices), tuple(slices))


def format_index_ranges(indices: list[int]) -> str:
    """Format ascending indices as ranges: [0, 1, 2, 5] becomes "0-2,5"."""
    ranges = []
    for _, pairs in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        consecutive = [index for _, index in pairs]
        ranges.append(f"{consecutive[0]}-{consecutive[-1]}" if len(consecutive) > 1 else str(consecutive[0]))
    return ",".join(ranges)
