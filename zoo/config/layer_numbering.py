"""Applies `keep_layers`: which layers a stack has, and which of them each layer table refers to."""

from zoo.config.settings import ConfigEntry, find_last_entry
from zoo.errors import ZooError


class LayerNumbering:
    """The layers of one stack in three numberings.

    A layer has an index in the resulting model, a source index in the checkpoint or variant that `keep_layers` selects
    from, and an original index from before any `keep_layers`, which its parts receive as `layer`.
    """

    def __init__(self, stack_entries: list[ConfigEntry], n_layers: int) -> None:
        """`stack_entries` are those outside layer tables, and `n_layers` is the value that they resolve to."""
        self._entries = stack_entries
        self._keep_entry = find_last_entry(stack_entries, "keep_layers")
        self._source_count = self._get_source_count(n_layers)
        self.source_indices = list(self._keep_entry.value if self._keep_entry else range(n_layers))
        all_original_indices, self.original_count = self._get_original_indices()
        self.original_indices = [all_original_indices[index] for index in self.source_indices]

    def list_selected_layers(self, entry: ConfigEntry) -> set[int]:
        """Return the indices of the layers that `entry` changes. A table that precedes `keep_layers` follows them."""
        assert entry.layers is not None
        earlier_entries = [other for other in self._entries if other.source_index <= entry.source_index]
        keep_entry = find_last_entry(earlier_entries, "keep_layers")
        depth_entry = find_last_entry(earlier_entries, "n_layers")
        if keep_entry:
            _validate_layer_indices(entry, entry.layers.indices, len(keep_entry.value))
        else:
            _validate_layer_indices(
                entry, entry.layers.indices, depth_entry.value if depth_entry else self._source_count
            )

        if keep_entry is self._keep_entry:
            return entry.layers.list_indices(len(self.source_indices))
        numbering = keep_entry.value if keep_entry else range(self._source_count)
        selected_sources = {numbering[index] for index in entry.layers.list_indices(len(numbering))}
        return {index for index, source_index in enumerate(self.source_indices) if source_index in selected_sources}

    def _get_source_count(self, n_layers: int) -> int:
        """Return the number of layers that `keep_layers` selects from."""
        keep_entry = self._keep_entry
        if keep_entry is None:
            return n_layers
        depth_entry = find_last_entry(self._entries, "n_layers")
        assert depth_entry is not None
        earlier_entries = [entry for entry in self._entries if entry.source_index < keep_entry.source_index]
        inherited_entry = find_last_entry(earlier_entries, "n_layers")
        kept_count = len(keep_entry.value)
        source_count = n_layers
        if inherited_entry and depth_entry.source_index >= keep_entry.source_index and n_layers == kept_count:
            source_count = inherited_entry.value  # n_layers only repeats how many layers are kept.
        elif depth_entry.source_index > keep_entry.source_index:
            raise ZooError(f"{depth_entry.location}: is {n_layers}, but keep_layers keeps {kept_count} layers.")
        _validate_layer_indices(keep_entry, frozenset(keep_entry.value), source_count)
        return source_count

    def _get_original_indices(self) -> tuple[list[int], int]:
        """Return the original index of each source layer, and the original number of layers."""
        indices_entry = find_last_entry(self._entries, "layer_indices")
        count_entry = find_last_entry(self._entries, "original_n_layers")
        indices = list(indices_entry.value) if indices_entry else []
        # If n_layers has grown since the indices were saved, the added layers are numbered after the others.
        next_index = max(indices, default=-1) + 1
        indices += range(next_index, next_index + self._source_count - len(indices))
        return indices, max(count_entry.value if count_entry else 0, max(indices) + 1)


def _validate_layer_indices(entry: ConfigEntry, indices: frozenset[int], layer_count: int) -> None:
    if max(indices, default=0) >= layer_count:
        raise ZooError(f"{entry.location}: there is no layer {max(indices)}; they run from 0 to {layer_count - 1}.")
