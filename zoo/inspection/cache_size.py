"""The memory that one sequence takes in the KV cache."""

from zoo.generation.kv_cache import SOURCE_LENGTH_MULTIPLE, WINDOW_MARGIN_TOKENS
from zoo.inspection.decode_step import DecodeStep, measure_decode_step
from zoo.model.transformer import Transformer

STATE_SNAPSHOTS_PER_SLOT = 2  # one of the prompt, and one before draft tokens


def compute_cache_bytes(model: Transformer, token_count: int, *, include_snapshots: bool = False) -> int:
    """Return the bytes that a sequence of `token_count` tokens takes in the cache, in the model's dtype.

    An encoder's input counts as `token_count` tokens too, up to its context length. With `include_snapshots`, the
    result is an upper bound that adds the copies of recurrent state and sliding windows that a slot may keep.
    """
    step = measure_decode_step(model, model.dtype)
    encoder = model.variant.stacks.get("encoder")
    source_length = min(token_count, encoder.settings["context_length"]) if encoder else 0
    return sum_cache_bytes(step, token_count, source_length, include_snapshots=include_snapshots)


def sum_cache_bytes(step: DecodeStep, token_count: int, source_length: int, *, include_snapshots: bool = False) -> int:
    """Return the cache bytes of one sequence, for a step that has already been measured."""
    full_bytes = 0
    ring_bytes = 0
    for layout in step.self_attention:
        if layout.window is None:
            full_bytes += layout.bytes_per_token * token_count
        else:
            ring_bytes += layout.bytes_per_token * min(token_count, layout.window + WINDOW_MARGIN_TOKENS)
    source_capacity = source_length + -source_length % SOURCE_LENGTH_MULTIPLE
    full_bytes += sum(layout.bytes_per_token * source_capacity for layout in step.cross_attention)
    snapshot_bytes = ring_bytes + STATE_SNAPSHOTS_PER_SLOT * step.state_bytes if include_snapshots else 0
    return full_bytes + ring_bytes + step.state_bytes + snapshot_bytes
