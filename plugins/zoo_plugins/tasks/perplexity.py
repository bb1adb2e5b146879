"""Perplexity of plain text, and of the answers in chats and prompt/completion rows."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

import zoo
from zoo.plugin_api import Conversation, ExampleEncoder, Pair, get_bos_ids, parse_record
from zoo_plugins.options import Count

type TokenPair = tuple[list[int], list[int]]

MAX_LOSS = 700  # exp overflows a little above this
MAX_SKIPPED_FRACTION = 0.1  # of the rows, as in training


class Perplexity(zoo.Task):
    """Perplexity of plain text, or of the answers that training would score. No token counts twice.

    Plain text is scored in windows, by default disjoint ones of the full context length. With a `stride` below the
    `window`, the overlap is only context. Across tokenizers, only bits per byte are comparable. With `chat_template`
    false, a prompt and its completion are joined as they are.
    """

    def __init__(
        self,
        *,
        window: Annotated[int, Field(ge=2)] | None = None,
        stride: Count | None = None,
        chat_template: bool = True,
    ) -> None:
        self.window = window
        self.stride = stride
        self.chat_template = chat_template

    def run(self, model: zoo.Model, data: zoo.Data) -> dict[str, Any]:
        window = self.window or model.variant["context_length"]
        stride = self.stride or window
        if stride > window:
            raise zoo.ZooError(f"stride must be at most window, got stride={stride} and window={window}.")
        splitter = _RowSplitter(model, window, stride, self.chat_template)
        loss = -sum(result.logprob for result in zoo.likelihoods(model, splitter.iterate_pairs(data)))
        if splitter.skipped_count > MAX_SKIPPED_FRACTION * splitter.example_row_count:
            raise zoo.ZooError(
                f"{splitter.skipped_count:,} of {splitter.example_row_count:,} rows are longer than window={window}. "
                "At most a tenth may be skipped."
            )
        if not splitter.token_count:
            raise zoo.ZooError(f"{data} has no text of two or more tokens.")
        metrics = {
            "perplexity": math.exp(min(loss / splitter.token_count, MAX_LOSS)),
            "loss": loss / splitter.token_count,
            "bits_per_byte": loss / math.log(2) / max(splitter.byte_count, 1),
            "tokens": splitter.token_count,
        }
        if splitter.example_row_count:
            return metrics | {"skipped_rows": splitter.skipped_count, "method": "answers and their end-of-turn tokens"}
        return metrics | {"method": f"windows of {window} tokens, stride {stride}"}


class _RowSplitter:
    """Splits rows into (context, scored tokens) pairs, and counts what is scored."""

    def __init__(self, model: zoo.Model, window: int, stride: int, use_chat_template: bool) -> None:
        self.tokenizer = model.tokenizer
        self.encoder = ExampleEncoder.from_model(model, use_chat_template)
        self.token_sizes = [len(token) for token in model.tokenizer.token_bytes()]
        self.window = window
        self.stride = stride
        self.token_count = self.byte_count = self.example_row_count = self.skipped_count = 0

    def iterate_pairs(self, data: zoo.Data) -> Iterator[TokenPair]:
        for row in data:
            record = parse_record(row)
            if isinstance(record, Pair) and record.is_unanswered:
                continue
            for context_ids, scored_ids in (
                self._split_text(row) if record is None else self._split_answers(row, record)
            ):
                self.token_count += len(scored_ids)
                if scored_ids:
                    yield context_ids, scored_ids

    def _split_answers(self, row: zoo.Row, record: Conversation | Pair) -> list[TokenPair]:
        with row.add_location():
            examples = self.encoder.encode_examples(record)
        pairs = []
        for turns in examples:
            previous_ids: list[int] = []
            for turn in turns:
                pairs.append((previous_ids + turn.context_ids, turn.answer_ids))
                previous_ids = previous_ids + turn.context_ids + turn.answer_ids
        self.example_row_count += 1
        if any(self._compute_input_length(pair) > self.window for pair in pairs):
            self.skipped_count += 1
            return []
        self.byte_count += sum(self._count_bytes(answer_ids) for _, answer_ids in pairs)
        return pairs

    def _split_text(self, row: zoo.Row) -> Iterator[TokenPair]:
        if self.encoder.has_encoder:
            raise zoo.ZooError(f"{row.location} is plain text, and an encoder-decoder needs source and target.")
        bos_ids = get_bos_ids(self.tokenizer)
        self.byte_count += self._count_bytes(bos_ids)  # they are not part of the text, and are subtracted below
        for window_ids, overlap in _iterate_windows(bos_ids, self._encode_chunks(row), self.window, self.stride):
            if not overlap:  # the first token has no context, so it is not scored
                self.byte_count -= self._count_bytes(window_ids[:1])
            context_length = max(overlap, 1)
            yield window_ids[:context_length], window_ids[context_length:]

    def _encode_chunks(self, row: zoo.Row) -> Iterator[list[int]]:
        for chunk in row.iterate_chunks():
            self.byte_count += len(chunk.encode())
            yield self.tokenizer.encode_piece(chunk)

    def _compute_input_length(self, pair: TokenPair) -> int:
        lengths = [len(token_ids) for token_ids in pair]
        return max(lengths) if self.encoder.has_encoder else sum(lengths) - 1

    def _count_bytes(self, token_ids: Iterable[int]) -> int:
        return sum(self.token_sizes[token_id] for token_id in token_ids)


def _iterate_windows(
    buffered_ids: list[int], chunks: Iterator[list[int]], window: int, stride: int
) -> Iterator[tuple[list[int], int]]:
    """Yield the ids of each window, with how many of them the previous window also had."""
    start = overlap = 0
    while True:
        while len(buffered_ids) - start < window and (chunk := next(chunks, None)) is not None:
            buffered_ids = buffered_ids[start:] + chunk
            start = 0
        window_ids = buffered_ids[start : start + window]
        if len(window_ids) <= overlap:
            return
        yield window_ids, overlap
        if len(window_ids) < window:
            return
        start += stride
        overlap = window - stride
