"""Tokenizes a dataset once, into cached files that are mapped into memory."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from zoo.data.cleaning import Cleaner
from zoo.data.examples import (
    DOCUMENT_START,
    TOKEN_ID_MASK,
    ExampleEncoder,
    Tokens,
    add_flag,
    compute_input_length,
    get_bos_ids,
)
from zoo.data.summary import DatasetSummary, Document, iterate_split_chunks
from zoo.errors import ZooError
from zoo.filesystem import get_cache_directory, read_json, write_atomically, write_json
from zoo.pretrained.model import Model

TOKENS_VERSION = 2  # raise it when the same data and tokenizer give other tokens
SPLIT_NAMES = ("train", "validation")
METADATA_FILE = "metadata.json"
EXAMPLE_DTYPE = np.dtype([(name, np.int64) for name in ("start", "end", "input_length", "row_number")])


@dataclass(frozen=True)
class Split:
    """The tokens for training or for validation."""

    tokens: Tokens
    examples: NDArray[Any] | None = None
    """The span in `tokens`, input length and row number of each example (`EXAMPLE_DTYPE`). None for plain text."""
    end_token_ids: list[int] = field(default_factory=list)
    """The tokens that end the dataset's answers, at which generation must stop."""
    end_text: str | None = None
    """The text that ends the dataset's answers, if the chat template has no token for that."""

    def count_rows(self) -> int:
        """Return the number of dataset rows that the examples come from."""
        return 0 if self.examples is None else len(np.unique(self.examples["row_number"]))

    def remove_long_rows(self, block_size: int) -> Split:
        """Return the split without the rows that have an example of more than `block_size` input tokens."""
        if self.examples is None:
            return self
        long_row_numbers = self.examples["row_number"][self.examples["input_length"] > block_size]
        return replace(self, examples=self.examples[~np.isin(self.examples["row_number"], long_row_numbers)])


def tokenize_dataset(
    model: Model,
    summary: DatasetSummary,
    validation_fraction: float,
    clean: bool = False,
    *,
    use_chat_template: bool = True,
) -> tuple[Split, Split]:
    """Return the training and validation splits of a dataset, from the cache if it has them.

    Args:
        model: The model whose tokenizer and chat template apply.
        summary: The validated dataset.
        validation_fraction: The fraction to hold out. With 0, the validation split is empty.
        clean: Whether to normalize the text and remove duplicates.
        use_chat_template: Whether prompt/completion rows go through the model's chat template.

    Raises:
        ZooError: If a row cannot be encoded, or has a token id outside the model's vocabulary.
    """
    if model.encoder is not None and summary.dataset_format != "pair":
        raise ZooError(f"{summary.data} is {summary.dataset_format}, and an encoder-decoder needs source and target.")
    encoder = ExampleEncoder.from_model(model, use_chat_template)
    directory = get_cache_directory("tokens") / _compute_cache_key(encoder, summary, validation_fraction, clean)
    if not directory.is_dir():
        try:
            with write_atomically(directory) as temporary_path:
                temporary_path.mkdir()
                _DatasetTokenizer(encoder, summary, validation_fraction, clean).write_files(temporary_path)
        except ZooError:
            if not directory.is_dir():  # otherwise another process wrote the same files first
                raise

    metadata = read_json(directory / METADATA_FILE)
    vocab_size = model.variant["vocab_size"]
    if metadata["max_token_id"] >= vocab_size:
        raise ZooError(f"the data has the token id {metadata['max_token_id']}, and vocab_size is {vocab_size}.")
    if clean:
        logging.getLogger("zoo").warning("Cleaning dropped %s.", metadata["cleaning_report"])

    def open_split(name: str) -> Split:
        tokens = _map_file(directory / f"{name}.tokens", np.dtype(np.uint32))
        if summary.dataset_format == "text":
            return Split(tokens)
        examples = _map_file(directory / f"{name}.examples", EXAMPLE_DTYPE)
        return Split(tokens, examples, metadata["end_token_ids"], metadata["end_text"])

    return open_split("train"), open_split("validation")


def _compute_cache_key(
    encoder: ExampleEncoder, summary: DatasetSummary, validation_fraction: float, clean: bool
) -> str:
    tokenizer = encoder.tokenizer
    dependencies = [
        TOKENS_VERSION,
        summary.digest,
        summary.dataset_format,
        float(validation_fraction),
        clean,
        tokenizer.fingerprint(),
        tokenizer.encode(""),
        tokenizer.start_id,
        tokenizer.end_ids,
        sorted(tokenizer.special_tokens),
        tokenizer.template_tokens,
        tokenizer.chat_template if encoder.applies_chat_template else None,
        encoder.prepare_messages,
        encoder.eos_ids,
        encoder.has_encoder,
    ]
    return hashlib.blake2b(repr(dependencies).encode(), digest_size=16).hexdigest()


class _DatasetTokenizer:
    """Writes the files of one cache entry."""

    def __init__(
        self, encoder: ExampleEncoder, summary: DatasetSummary, validation_fraction: float, clean: bool
    ) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.summary = summary
        self.validation_fraction = validation_fraction
        self.cleaner = Cleaner(self.tokenizer.special_tokens) if clean else None
        self.last_answer_ids: set[int] = set()

    def write_files(self, directory: Path) -> None:
        max_token_id = 0
        token_counts = dict.fromkeys(SPLIT_NAMES, 0)
        with ExitStack() as stack:
            token_files, example_files = (
                {name: stack.enter_context((directory / f"{name}.{suffix}").open("wb")) for name in SPLIT_NAMES}
                for suffix in ("tokens", "examples")
            )
            progress = stack.enter_context(
                tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=2, disable=None)
            )
            for row_number, document in enumerate(self.summary.iterate_documents(), 1):
                if self.cleaner and self.cleaner.is_duplicate(document.digest):
                    continue
                for split_name, tokens in self._tokenize_document(document):
                    start = token_counts[split_name]
                    token_counts[split_name] += len(tokens)
                    token_files[split_name].write(tokens.tobytes())
                    if document.record is not None:
                        example = (start, start + len(tokens), compute_input_length(tokens), row_number)
                        example_files[split_name].write(np.array(example, EXAMPLE_DTYPE).tobytes())
                    max_token_id = max(max_token_id, int((tokens & TOKEN_ID_MASK).max(initial=0)))
                    progress.update(len(tokens))
        metadata = {"max_token_id": max_token_id, "cleaning_report": self.cleaner and self.cleaner.format_report()}
        write_json(directory / METADATA_FILE, metadata | self._describe_answer_endings())

    def _tokenize_document(self, document: Document) -> Iterator[tuple[str, Tokens]]:
        training_length = self.summary.compute_training_length(
            document, self.validation_fraction, self.encoder.applies_chat_template
        )
        if document.record is None:
            yield from self._tokenize_text(document, training_length)
            return
        record = document.record.map_texts(self.cleaner.clean_text) if self.cleaner else document.record
        with document.row.add_location():
            examples = self.encoder.encode_examples(record)
        for turns in examples:
            self.last_answer_ids.update(token_id for turn in turns for token_id in turn.answer_ids[-1:])
            yield "train" if training_length else "validation", self.encoder.build_tokens(turns)

    def _tokenize_text(self, document: Document, training_length: int) -> Iterator[tuple[str, Tokens]]:
        current_split = None
        for is_validation, text in iterate_split_chunks(document.row, training_length):
            with document.row.add_location():
                token_ids = self.tokenizer.encode_piece(self.cleaner.clean_text(text) if self.cleaner else text)
            if not token_ids:
                continue
            split_name = "validation" if is_validation else "train"
            if split_name == current_split:
                yield split_name, add_flag(token_ids)
            else:
                tokens = add_flag(get_bos_ids(self.tokenizer) + token_ids)
                tokens[0] |= DOCUMENT_START
                current_split = split_name
                yield split_name, tokens
        if current_split:
            yield current_split, add_flag(self.tokenizer.end_ids[:1])

    def _describe_answer_endings(self) -> dict[str, Any]:
        stop_candidates = {*self.encoder.eos_ids, *self.tokenizer.special_tokens.values()}
        end_token_ids = sorted(self.last_answer_ids & stop_candidates)
        end_of_turn = self.encoder.end_of_turn
        end_text = end_of_turn.marker.strip() if end_of_turn and not end_token_ids else None
        return {"end_token_ids": end_token_ids, "end_text": end_text}


def _map_file(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
