"""The attention kernel for many float32 queries, where arithmetic is the limit.

It follows FlashAttention: a tile of queries passes over the keys in blocks, with a running softmax. The queries lie
side by side in vector lanes, so both products are sums of outer products, and the softmax never crosses lanes.
"""

import math
from collections.abc import Iterator

from zoo.kernels.attention_operands import AttentionConstants, AttentionOperands
from zoo.kernels.builder import F32, I32, KernelBuilder, Pointer, Value, Variable
from zoo.kernels.outer_products import accumulate_outer_products, get_panel_width, get_tile_height
from zoo.kernels.vector_math import compute_exp, compute_reciprocal, compute_tanh

BLOCK_KEYS = 48  # A multiple of every tile height.
LOWEST_SCORE = -1e30  # Finite, so that a block in which a query sees no key gives weights of 0 and not NaN.


def emit_prefill_attention(builder: KernelBuilder, *arguments: Value, constants: AttentionConstants) -> None:
    """Emit the kernel. The attention must be causal and without a bias, and no position may reach the capacity."""
    operands = AttentionOperands(arguments, constants)
    for item in builder.parallel_range(operands.batch_size * operands.kv_head_count * operands.time):
        row_and_head = item // operands.time
        kv_head_count = operands.kv_head_count
        operands.store_token(row_and_head // kv_head_count, row_and_head % kv_head_count, item % operands.time)
    builder.wait_at_barrier()

    tile = PrefillTile(builder, operands)
    tile_count = (operands.time + (tile.width - 1)) // tile.width
    item_count = operands.batch_size * operands.head_count * tile_count
    # Threads alternate, because later tiles attend to more keys.
    for item in builder.serial_range(builder.get_thread_index(), item_count, builder.get_thread_count()):
        row_and_head = item // tile_count
        first_step = item % tile_count * tile.width
        tile.compute_output(row_and_head // operands.head_count, row_and_head % operands.head_count, first_step)


class PrefillTile:
    """One thread's working memory for `width` consecutive queries of a head. Each array is `[..., width]`."""

    def __init__(self, builder: KernelBuilder, operands: AttentionOperands) -> None:
        self.builder = builder
        self.operands = operands
        self.constants = operands.constants
        self.width = get_panel_width(builder.target)
        self.height = get_tile_height(builder.target)
        self.queries, self.scores, self.weighted_values = (
            builder.allocate_scratch(builder.create_constant(length * self.width), F32)
            for length in (self.constants.key_dim, BLOCK_KEYS, self.constants.value_dim)
        )
        self.max_scores = builder.create_accumulator(self.width)
        self.denominators = builder.create_accumulator(self.width)

    def compute_output(self, row: Value, head: Value, first_step: Value) -> None:
        """Emit the attention of the queries from `first_step` on."""
        builder = self.builder
        operands = self.operands
        step_count = (operands.time - first_step).clamp_max(self.width)
        self._load_queries(row, head, first_step, step_count)

        keys, values = operands.locate_cache(row, head // operands.group_size)
        first_position = operands.get_cached_length(row) + first_step
        end_position = first_position + step_count
        for block_start in builder.serial_range(
            (first_position + 1 - operands.window).clamp_min(0), end_position, BLOCK_KEYS
        ):
            key_count = (end_position - block_start).clamp_max(BLOCK_KEYS)
            self._compute_scores(keys + block_start * self.constants.key_dim, key_count)
            rescaling = self._update_softmax(first_position - block_start, key_count)
            self._accumulate_values(values + block_start * self.constants.value_stride, key_count, rescaling)

        inverse_denominators = compute_reciprocal(self.denominators.value)
        for offset in builder.serial_range(0, self.constants.value_dim * self.width, self.width):
            self.weighted_values[offset] = self.weighted_values.load_vector(offset, self.width) * inverse_denominators
        for lane in builder.serial_range(0, step_count):
            output = operands.locate_output(row, head, first_step + lane)
            for channel in builder.serial_range(0, self.constants.value_dim):
                output[channel] = self.weighted_values[channel * self.width + lane]

    def _load_queries(self, row: Value, head: Value, first_step: Value, step_count: Value) -> None:
        """Transpose the scaled queries, repeating the last one in the spare lanes, and reset the running sums."""
        builder = self.builder
        constants = self.constants
        for lane in builder.serial_range(0, self.width):
            query = self.operands.q.locate_vector(row, head, first_step + lane.clamp_max(step_count - 1))
            for channel in builder.serial_range(0, constants.key_dim):
                self.queries[channel * self.width + lane] = query[channel] * constants.scale
        zeros = builder.create_constant([0.0] * self.width, F32)
        for offset in builder.serial_range(0, constants.value_dim * self.width, self.width):
            self.weighted_values[offset] = zeros
        self.max_scores.value = zeros + LOWEST_SCORE
        self.denominators.value = zeros
        if constants.has_sinks:
            self.max_scores.value = self.max_scores.value.clamp_min(self.operands.sinks[head])
            self.denominators.value = compute_exp(zeros + self.operands.sinks[head] - self.max_scores.value)

    def _compute_scores(self, keys: Pointer, key_count: Value) -> None:
        key_dim = self.constants.key_dim
        zeros = self.builder.create_constant([0.0] * self.width, F32)
        for first_key in self.builder.serial_range(0, key_count, self.height):
            tile_keys = [keys + (first_key + index).clamp_max(key_count - 1) * key_dim for index in range(self.height)]
            rows = accumulate_outer_products([zeros] * self.height, tile_keys, 1, self.queries, key_dim)
            for index, scores in enumerate(rows):
                self.scores[(first_key + index) * self.width] = scores

    def _update_softmax(self, first_distance: Value, key_count: Value) -> Value:
        """Turn the block's scores into unnormalized weights, and return the factor on the earlier blocks' sums.

        `first_distance` is the first query's position minus the first key's.
        """
        builder = self.builder
        softcap = self.constants.softcap
        lane_numbers = builder.create_constant(list(range(self.width)), I32)
        window = self.operands.window.convert_to(I32)
        max_scores = Variable(self.max_scores.value)
        for key in builder.serial_range(0, key_count):
            scores = self.scores.load_vector(key * self.width, self.width)
            if softcap:
                scores = compute_tanh(scores / softcap) * softcap
            distances = lane_numbers + (first_distance - key).convert_to(I32)
            scores = distances.select_less_than(window, scores, -math.inf)
            scores = distances.select_less_than(0, scores.coerce_operand(-math.inf), scores)
            self.scores[key * self.width] = scores
            max_scores.value = max_scores.value.clamp_min(scores)

        rescaling = compute_exp(self.max_scores.value - max_scores.value)
        self.max_scores.value = max_scores.value
        self.denominators.value *= rescaling
        for offset in builder.serial_range(0, key_count * self.width, self.width):
            weights = compute_exp(self.scores.load_vector(offset, self.width) - max_scores.value)
            self.scores[offset] = weights
            self.denominators.value += weights
        return rescaling

    def _accumulate_values(self, values: Pointer, key_count: Value, rescaling: Value) -> None:
        for first_channel, channel_count in self._iterate_channel_tiles():
            sums = self.weighted_values + first_channel * self.width
            offsets = range(0, channel_count * self.width, self.width)
            initial_rows = [sums.load_vector(offset, self.width) * rescaling for offset in offsets]
            channels = [values + first_channel + index for index in range(channel_count)]
            rows = accumulate_outer_products(
                initial_rows, channels, self.constants.value_stride, self.scores, key_count
            )
            for offset, total in zip(offsets, rows, strict=True):
                sums[offset] = total

    def _iterate_channel_tiles(self) -> Iterator[tuple[Value, int]]:
        """Emit a loop over whole tiles of value channels, and then the rest. Yields the first channel and the count."""
        remainder = self.constants.value_dim % self.height
        whole_count = self.constants.value_dim - remainder
        for first_channel in self.builder.serial_range(0, whole_count, self.height):
            yield first_channel, self.height
        if remainder:
            yield self.builder.create_constant(whole_count), remainder
