"""The attention kernel for a few queries, where reading the KV cache is the limit.

Each query is computed on its own and in a fixed order, so its result does not depend on the batch or on how many
tokens the step has. The queries that share a key head form a tile. Each block of keys or values passes through all
queries of the tile while it is in the L1 cache, so it is read from memory once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from zoo.kernels.attention_operands import AttentionConstants, AttentionOperands
from zoo.kernels.builder import CACHE_LINE_BYTES, F32, I32, KernelBuilder, Pointer, Value, Variable, sum_lanes_jointly
from zoo.kernels.vector_math import STORAGE_TYPES, compute_exp, compute_reciprocal, compute_tanh, load_as_float32

TILE_STEPS = 16
MAX_UNROLLED_CHANNELS = 32
BLOCK_BYTES = 8192  # Of keys or values. A block and the prefetched next one fit in the L1 cache.


@dataclass(frozen=True)
class Query:
    """One head at one step of a row, and the cached tokens that it attends to, which are numbered from 0."""

    head: Value
    step: Value
    index_in_tile: Value
    first_position: Value
    first_index: Value  # Where the cache stores token 0.
    token_count: Value
    scores: Pointer
    weighted_values: Pointer


@dataclass(frozen=True)
class Block:
    """Consecutive keys or values of one query, with their scores."""

    tokens: Pointer
    token_count: Value
    scores: Pointer
    next_tokens: Pointer
    prefetch_part: Value  # Which part of `next_tokens` this query prefetches.


def emit_decode_attention(
    builder: KernelBuilder, *arguments: Value, constants: AttentionConstants, prefetch_part_count: int
) -> None:
    """Emit the kernel. `prefetch_part_count` queries of a tile divide the prefetching among them."""
    operands = AttentionOperands(arguments, constants)
    group_size = operands.group_size
    lanes = math.gcd(constants.key_dim, builder.target.lanes)
    scratch_per_query = operands.capacity + (lanes + constants.value_dim)
    scratch = builder.allocate_scratch(group_size * operands.time.clamp_max(TILE_STEPS) * scratch_per_query, F32)
    block_elements = _compute_block_size(constants, lanes) * max(constants.key_dim, constants.value_stride)
    copied_block = builder.allocate_scratch(builder.create_constant(block_elements), STORAGE_TYPES[constants.dtype])

    # Threads divide the query heads. Key heads are the outer index, so that long and short rows are spread evenly.
    first_item, end_item = builder.get_thread_range(operands.head_count * operands.batch_size)
    first_group = first_item // group_size
    last_group = (end_item + group_size - 1) // group_size - 1
    for forward_group in builder.serial_range(first_group, last_group + 1):
        # Even threads go backward, so that two threads that share a key head read it at about the same time.
        backward_group = last_group - (forward_group - first_group)
        group = (builder.get_thread_index() & 1).select_less_than(1, backward_group, forward_group)
        kv_head = group // operands.batch_size
        row = group % operands.batch_size
        first_head = kv_head * group_size + (first_item - group * group_size).clamp_min(0)
        end_head = kv_head * group_size + (end_item - group * group_size).clamp_max(group_size)

        # Two threads that share a key head store the same numbers, so they need no synchronization.
        for step in builder.serial_range(0, operands.time):
            operands.store_token(row, kv_head, step)

        keys, values = operands.locate_cache(row, kv_head)
        for first_step in builder.serial_range(0, operands.time, TILE_STEPS):
            steps = (first_step, (first_step + TILE_STEPS).clamp_max(operands.time))
            tile = QueryTile(
                operands=operands,
                lanes=lanes,
                prefetch_part_count=prefetch_part_count,
                row=row,
                heads=(first_head, end_head),
                steps=steps,
                scratch=scratch,
                scratch_per_query=scratch_per_query,
                copied_block=copied_block,
            )
            tile.compute_scores(keys, values)
            tile.apply_softmax()
            tile.accumulate_values(values)
            for query in tile.iterate_queries():
                output = operands.locate_output(row, query.head, query.step)
                output[0] = query.weighted_values.load_vector(0, constants.value_dim)


@dataclass(frozen=True)
class QueryTile:
    """A range of heads that share a key head, at a range of steps of one row."""

    operands: AttentionOperands
    lanes: int
    prefetch_part_count: int
    row: Value
    heads: tuple[Value, Value]
    steps: tuple[Value, Value]
    scratch: Pointer
    scratch_per_query: Value
    copied_block: Pointer

    def iterate_queries(self) -> Iterator[Query]:
        """Emit loops over the tile's queries."""
        builder = self.scratch.builder
        operands = self.operands
        (first_head, end_head), (first_step, end_step) = self.heads, self.steps
        for step in builder.serial_range(first_step, end_step):
            end_position = operands.get_end_position(self.row, step)
            token_count = end_position.clamp_max(operands.window)
            first_position = end_position - token_count
            first_index = first_position % operands.capacity
            for head in builder.serial_range(first_head, end_head):
                index = (step - first_step) * (end_head - first_head) + (head - first_head)
                weighted_values = self.scratch + index * self.scratch_per_query
                scores = weighted_values + operands.constants.value_dim
                yield Query(head, step, index, first_position, first_index, token_count, scores, weighted_values)

    def compute_scores(self, keys: Pointer, values: Pointer) -> None:
        """Fill each query's scores, and pad the last vector with minus infinity. `values` is only prefetched."""
        builder = keys.builder
        constants = self.operands.constants
        key_dim = constants.key_dim
        lanes = self.lanes
        lane_numbers = builder.create_constant(list(range(lanes)), I32)
        unrolled_size = math.gcd(key_dim, MAX_UNROLLED_CHANNELS)
        for query, block in self._iterate_blocks(keys, key_dim, values):
            query_vector = self.operands.q.locate_vector(self.row, query.head, query.step)
            for offset in builder.serial_range(0, block.token_count, lanes):
                sums = [builder.create_accumulator(lanes) for _ in range(lanes)]
                for first_channel in builder.serial_range(0, key_dim, unrolled_size):
                    self._prefetch_part(block, offset * key_dim + first_channel * lanes, unrolled_size * lanes)
                    first_key = block.tokens + (offset * key_dim + first_channel)
                    for channel in range(0, unrolled_size, lanes):
                        query_channels = load_as_float32(query_vector + first_channel, channel, lanes)
                        for lane, total in enumerate(sums):
                            total.value += query_channels * load_as_float32(first_key, lane * key_dim + channel, lanes)

                scores = sum_lanes_jointly([total.value for total in sums]) * constants.scale
                if constants.softcap:
                    scores = compute_tanh(scores / constants.softcap) * constants.softcap
                remaining_count = (block.token_count - offset).convert_to(I32)
                block.scores[offset] = lane_numbers.select_less_than(remaining_count, scores, -math.inf)

    def apply_softmax(self) -> None:
        """Turn each query's scores into weights, and clear its sum of values."""
        builder = self.scratch.builder
        operands = self.operands
        for query in self.iterate_queries():
            if operands.constants.has_bias:
                row_bias = operands.bias.locate_vector(self.row, query.head, query.step) + query.first_position
                for number in builder.serial_range(0, query.token_count):
                    query.scores[number] += row_bias[number]
            sink = operands.sinks[query.head] if operands.constants.has_sinks else None
            _normalize_scores(query.scores, query.token_count, sink, self.lanes)
            query.weighted_values[0] = builder.create_constant([0.0] * operands.constants.value_dim, F32)

    def accumulate_values(self, values: Pointer) -> None:
        """Add up each query's weighted values, in strips of channels that are narrow enough to stay in registers."""
        builder = values.builder
        constants = self.operands.constants
        max_strip_size = builder.target.lanes * builder.target.register_count // 2
        stride = constants.value_stride
        for query, block in self._iterate_blocks(values, stride, values):
            for strip_start in range(0, constants.value_dim, max_strip_size):
                strip_size = min(max_strip_size, constants.value_dim - strip_start)
                total = Variable(query.weighted_values.load_vector(strip_start, strip_size))
                for offset in builder.serial_range(0, block.token_count, self.lanes):
                    self._prefetch_part(block, offset * stride + strip_start * self.lanes, strip_size * self.lanes)
                    first_value = block.tokens + offset * stride
                    for lane in range(self.lanes):  # Past the last token, the weight is 0.
                        strip = load_as_float32(first_value, lane * stride + strip_start, strip_size)
                        total.value += strip * (block.scores + offset)[lane]
                query.weighted_values[strip_start] = total.value

    def _iterate_blocks(self, tokens: Pointer, stride: int, next_tokens: Pointer) -> Iterator[tuple[Query, Block]]:
        """Emit loops over blocks of `tokens` and then queries. After the last block, `next_tokens` will be read."""
        builder = tokens.builder
        block_size = _compute_block_size(self.operands.constants, self.lanes)
        max_token_count = self.operands.get_end_position(self.row, self.steps[1] - 1).clamp_max(self.operands.window)
        for start in builder.serial_range(0, max_token_count, block_size):
            for query in self.iterate_queries():
                token_count = (query.token_count - start).clamp_max(block_size)
                later_block = (tokens + self._get_cache_index(query, start + block_size) * stride).address
                first_block = (next_tokens + query.first_index * stride).address
                next_address = (start + block_size).select_less_than(query.token_count, later_block, first_block)
                prefetch_part = query.index_in_tile % self.prefetch_part_count
                block_tokens = self._make_contiguous(query, tokens, stride, start, token_count)
                next_block = Pointer(next_address, tokens.element_type)
                yield query, Block(block_tokens, token_count, query.scores + start, next_block, prefetch_part)

    def _get_cache_index(self, query: Query, number: Value) -> Value:
        index = query.first_index + number
        return index.select_less_than(self.operands.capacity, index, index - self.operands.capacity)

    def _make_contiguous(self, query: Query, tokens: Pointer, stride: int, start: Value, count: Value) -> Pointer:
        """Return `count` tokens, and copies of the last up to a multiple of `lanes`. Most blocks need no copy."""
        builder = tokens.builder
        first_index = self._get_cache_index(query, start)
        address = Variable((tokens + first_index * stride).address)
        padded_count = (count + (self.lanes - 1)) & -self.lanes
        with builder.if_positive(padded_count - count.clamp_max(self.operands.capacity - first_index)):
            for offset in builder.serial_range(0, padded_count):
                index = self._get_cache_index(query, start + offset.clamp_max(count - 1))
                self.copied_block[offset * stride] = tokens.load_vector(index * stride, stride)
            address.value = self.copied_block.address
        return Pointer(address.value, tokens.element_type)

    def _prefetch_part(self, block: Block, start: Value, size: int) -> None:
        """Request this query's part of `size` elements of the next block, so that memory works while all compute."""
        line_size = CACHE_LINE_BYTES // self.operands.constants.dtype.itemsize
        part_size = math.ceil(size / line_size / self.prefetch_part_count) * line_size
        part = block.next_tokens + (start + block.prefetch_part * part_size)
        for offset in range(0, part_size, line_size):
            part.prefetch_line(offset, is_reused=True)


def _compute_block_size(constants: AttentionConstants, lanes: int) -> int:
    return max(BLOCK_BYTES // (constants.key_dim * constants.dtype.itemsize) // lanes, 1) * lanes


def _normalize_scores(scores: Pointer, count: Value, sink: Value | None, lanes: int) -> None:
    builder = scores.builder
    running_max = builder.create_accumulator(lanes, -math.inf)
    for number in builder.serial_range(0, count, lanes):
        running_max.value = running_max.value.clamp_min(scores.load_vector(number, lanes))
    max_score = running_max.value.find_max_lane()
    if sink is not None:
        max_score = max_score.clamp_min(sink)

    total = builder.create_accumulator(lanes)
    for number in builder.serial_range(0, count, lanes):
        numerators = compute_exp(scores.load_vector(number, lanes) - max_score)
        scores[number] = numerators
        total.value += numerators
    denominator = total.value.sum_lanes()
    if sink is not None:
        denominator += compute_exp((sink - max_score).broadcast_to(1)).sum_lanes()

    inverse_denominator = compute_reciprocal(denominator)
    for number in builder.serial_range(0, count, lanes):
        scores[number] = scores.load_vector(number, lanes) * inverse_denominator
