"""`zoo train --dry-run`: shows how the data would be read, without training."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from zoo.data.batches import PackedDataset
from zoo.data.examples import DOCUMENT_START, ENCODER_INPUT, LOSS_MASKED, TOKEN_ID_MASK, Tokens
from zoo.data.sources import DataSource
from zoo.interfaces.tokenizer import Tokenizer
from zoo.pretrained.model import Model
from zoo.training.setup import Dataset, prepare_training

UNSCORED_FLAGS = LOSS_MASKED | ENCODER_INPUT | DOCUMENT_START
COUNTING_CHUNK_TOKENS = 2**22
TRAINED_SPAN = "⟦{}⟧"


@dataclass(frozen=True)
class SplitReport:
    """The size of the training or validation split."""

    sequences: int
    """Examples, or full blocks of plain text."""
    tokens: int
    trained_tokens: int


@dataclass(frozen=True)
class DataReport:
    """What a run would train on."""

    format: str
    rows: int
    skipped_rows: int
    """The rows that are longer than `block_size`."""
    unused_columns: list[str]
    train: SplitReport
    validation: SplitReport
    block_size: int | None
    batch_size: int | None
    steps: int | None
    epochs: float
    example: str
    """The first training sequence, with the trained tokens between ⟦ and ⟧."""

    def __str__(self) -> str:
        lines = [f"Format: {self.format}", f"Rows: {self.rows:,}"]
        if self.skipped_rows:
            lines.append(f"Skipped: {self.skipped_rows:,} rows that are longer than block_size={self.block_size}")
        if self.unused_columns:
            lines.append(f"Unused columns: {', '.join(self.unused_columns)}")
        for name, split in (("Training", self.train), ("Validation", self.validation)):
            lines.append(
                f"{name}: {split.sequences:,} sequences, {split.tokens:,} tokens, {split.trained_tokens:,} in the loss"
            )
        lines.append(f"Steps: {self.steps:,} of {self.batch_size} sequences, or {self.epochs:.3g} epochs")
        lines += ["", f"Example, with the trained tokens in {TRAINED_SPAN.format(' ')}:", self.example]
        return "\n".join(lines)


def describe_training_data(
    model: Model, data: DataSource, val_data: DataSource | None, tables: Sequence[Mapping[str, Any]]
) -> DataReport:
    """Return the report for a run with these arguments, which are those of `prepare_training`."""
    setup = prepare_training(model, data, val_data, tables)
    summary = setup.summaries[0]
    return DataReport(
        format=", ".join(summary.format_names) or f"encoded by the trainer {setup.options.trainer.name}",
        rows=summary.row_count,
        skipped_rows=setup.skipped_row_count,
        unused_columns=list(summary.unused_columns),
        train=_measure_split(setup.train_dataset),
        validation=_measure_split(setup.validation_dataset),
        block_size=setup.options.block_size,
        batch_size=setup.options.batch_size,
        steps=setup.options.steps,
        epochs=setup.epoch_count,
        example=_mark_trained_tokens(model.tokenizer, setup.train_dataset.get_sequence(0)),
    )


def _measure_split(dataset: Dataset) -> SplitReport:
    chunks: Iterable[Tokens] = map(dataset.get_sequence, range(len(dataset)))
    if isinstance(dataset, PackedDataset) and dataset.example_lengths is None:
        tokens = dataset.split.tokens
        chunk_starts = range(0, len(tokens), COUNTING_CHUNK_TOKENS)
        chunks = (tokens[start : start + COUNTING_CHUNK_TOKENS] for start in chunk_starts)
    token_count = trained_count = 0
    for chunk in chunks:
        token_count += len(chunk)
        trained_count += int(np.count_nonzero(chunk & UNSCORED_FLAGS == 0))
    return SplitReport(len(dataset), token_count, trained_count)


def _mark_trained_tokens(tokenizer: Tokenizer, tokens: Tokens) -> str:
    token_bytes = tokenizer.token_bytes()
    is_trained = (tokens & UNSCORED_FLAGS == 0).tolist()
    spans = []
    for is_trained_span, span in groupby(
        zip(is_trained, (tokens & TOKEN_ID_MASK).tolist(), strict=True), lambda pair: pair[0]
    ):
        text = b"".join(token_bytes[token_id] for _, token_id in span).decode(errors="replace")
        spans.append(TRAINED_SPAN.format(text) if is_trained_span else text)
    return "".join(spans)
