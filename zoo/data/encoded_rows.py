"""Datasets for a trainer that defines `encode_row`: any columns in, `batch.extras` out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from zoo.data.batches import collate_sequences, sample_step_indices, select_evenly_spaced
from zoo.data.examples import (
    LOSS_MASKED,
    TOKEN_ID_MASK,
    ExampleEncoder,
    Tokens,
    add_flag,
    compute_input_length,
    get_bos_ids,
)
from zoo.data.records import list_matching_formats, parse_record
from zoo.data.rows import Row
from zoo.data.summary import DatasetSummary
from zoo.errors import ZooError, format_truncated_list
from zoo.interfaces.training import Batch, EncodedRow

type RowEncoder = Callable[[Mapping[str, Any]], EncodedRow]


@dataclass(frozen=True)
class EncodedExample:
    """One row: the tokens for `batch.ids` and `batch.targets`, and the values for `batch.extras`."""

    tokens: Tokens
    extras: dict[str, Tensor]

    @property
    def length(self) -> int:
        """The length of the longest sequence of integers, any of which the trainer may pass to the model."""
        sequences = filter(_is_token_sequence, self.extras.values())
        return max([compute_input_length(self.tokens), *map(len, sequences)])


class EncodedRowDataset:
    """Has the batch methods of `PackedDataset`. Its rows are padded, and never packed."""

    def __init__(self, examples: Sequence[EncodedExample], block_size: int) -> None:
        self.examples = examples
        self.block_size = block_size
        self.example_lengths: NDArray[np.int64] = np.array([example.length for example in examples], np.int64)

    def __len__(self) -> int:
        return len(self.examples)

    def get_training_batch(self, step: int, batch_size: int, seed: int, same_blocks: bool = False) -> Batch:
        """Return the `batch_size` rows of `step`. Each epoch has every row once."""
        return self._collate_rows([index for index, _ in sample_step_indices(len(self), step, batch_size, seed)])

    def iterate_batches(self, token_count: int, batch_size: int) -> Iterator[Batch]:
        """Yield evenly spaced rows that have about `token_count` tokens in all."""
        indices = select_evenly_spaced(len(self), token_count / max(int(self.example_lengths.sum()), 1))
        return map(self._collate_rows, batched(indices, batch_size, strict=False))

    def get_sequence(self, index: int) -> Tokens:
        """Return the tokens of a row."""
        return self.examples[index].tokens

    def _collate_rows(self, indices: Sequence[int]) -> Batch:
        examples = [self.examples[index] for index in indices]
        extras = {}
        for name in examples[0].extras:
            values = [example.extras[name] for example in examples]
            if values[0].ndim == 0:
                extras[name] = torch.stack(values)
                extras[f"{name}_mask"] = torch.ones(len(values), dtype=torch.bool)
            else:
                extras[name] = pad_sequence(values, batch_first=True)
                lengths = torch.tensor([len(value) for value in values])
                extras[f"{name}_mask"] = torch.arange(extras[name].shape[1]) < lengths[:, None]
        return replace(collate_sequences([example.tokens for example in examples], self.block_size), extras=extras)


def encode_rows(
    summary: DatasetSummary,
    validation_fraction: float,
    encode_row: RowEncoder,
    encoder: ExampleEncoder,
    vocab_size: int,
) -> tuple[list[EncodedExample], list[EncodedExample]]:
    """Return the training and validation examples that `encode_row` makes of a dataset.

    Raises:
        ZooError: If `encode_row` rejects a row, or its results differ between rows in their keys or dimensions.
    """
    training_examples: list[EncodedExample] = []
    validation_examples: list[EncodedExample] = []
    expected_layout = None
    documents = tqdm(summary.iterate_documents(), "Encoding", summary.row_count, unit=" rows", delay=2, disable=None)
    for document in documents:
        extras = _call_encode_row(encode_row, document.row)
        tokens = _build_tokens(document.row, extras, encoder)
        with document.row.add_location():
            layout = {name: (value.ndim, *value.shape[1:]) for name, value in extras.items()}
            expected_layout = expected_layout or layout
            if layout != expected_layout:
                raise ZooError("encode_row must return the same keys and dimensions for every row, and did not here.")
            if (max_token_id := int((tokens & TOKEN_ID_MASK).max())) >= vocab_size:
                raise ZooError(f"the row has the token id {max_token_id}, and vocab_size is {vocab_size}.")
        is_training = summary.compute_training_length(document, validation_fraction, as_chat=False)
        (training_examples if is_training else validation_examples).append(EncodedExample(tokens, extras))
    _promote_dtypes(training_examples + validation_examples)
    return training_examples, validation_examples


class RowFields(dict[str, Any]):
    """The row that `encode_row` receives. Column names match in any letter case."""

    def __missing__(self, name: str) -> Any:
        if name.lower() not in self:
            raise ZooError(f'there is no column "{name}". It has: {format_truncated_list(self, 8)}.')
        return self[name.lower()]


def _call_encode_row(encode_row: RowEncoder, row: Row) -> dict[str, Tensor]:
    fields = RowFields(row.fields if row.file is None else {"text": "".join(row.iterate_chunks())})
    try:
        encoded_row = encode_row(fields)
    except ValueError as error:
        raise ZooError(f"{row.location}: {error}") from error
    if not isinstance(encoded_row, Mapping):
        raise ZooError(f"{row.location}: encode_row must return a dict, got {encoded_row!r:.60}.")
    extras = {}
    for name, value in encoded_row.items():
        if f"{name}_mask" in encoded_row:
            raise ZooError(f'encode_row cannot return "{name}_mask": that name is the padding mask of "{name}".')
        try:
            is_empty_list = isinstance(value, list | tuple) and not value
            extras[name] = torch.as_tensor(value, dtype=torch.int64 if is_empty_list else None).detach().cpu()
        except TypeError, ValueError, RuntimeError:
            raise ZooError(f'{row.location}: encode_row must return numbers, and "{name}" is {value!r:.60}.') from None
    return extras


def _build_tokens(row: Row, extras: Mapping[str, Tensor], encoder: ExampleEncoder) -> Tokens:
    """Return the row's "ids", or else its standard encoding, or else one position of padding."""
    padding = add_flag([0], LOSS_MASKED)
    if "ids" in extras:
        token_ids = extras["ids"]
        if token_ids.ndim != 1 or token_ids.is_floating_point() or not len(token_ids) or token_ids.min() < 0:
            raise ZooError(f'{row.location}: encode_row must return "ids" as a non-empty list of token ids.')
        return np.concatenate([add_flag(token_ids.tolist()), padding])
    if len(list_matching_formats(row)) == 1:
        try:
            return _encode_standard_format(row, encoder)
        except ZooError:
            # A trainer that tokenizes the row itself may give the standard columns another meaning.
            if not any(map(_is_token_sequence, extras.values())):
                raise
    return np.concatenate([padding, padding])


def _encode_standard_format(row: Row, encoder: ExampleEncoder) -> Tokens:
    record = parse_record(row)
    if record is not None:
        with row.add_location():
            return encoder.build_tokens([encoder.encode_last_answer(record)])
    tokenizer = encoder.tokenizer
    text = "".join(row.iterate_chunks())
    with row.add_location():
        token_ids = get_bos_ids(tokenizer) + tokenizer.encode_piece(text)
    last_token = add_flag(tokenizer.end_ids[:1]) if tokenizer.end_ids else add_flag([0], LOSS_MASKED)
    return np.concatenate([add_flag(token_ids), last_token])


def _is_token_sequence(value: Tensor) -> bool:
    return value.ndim == 1 and value.dtype is torch.int64


def _promote_dtypes(examples: Sequence[EncodedExample]) -> None:
    """Give each key one dtype, so that a column of 1 and 0.5 is floating point in every batch."""
    for name in examples[0].extras:
        dtype = reduce(torch.promote_types, {example.extras[name].dtype for example in examples})
        for example in examples:
            example.extras[name] = example.extras[name].to(dtype)
