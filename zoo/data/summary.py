"""Validates a dataset in one pass, and assigns its content to training or validation."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from zoo.data.records import TEXT_FORMAT, Conversation, Pair, Record, detect_format, parse_record
from zoo.data.rows import Row
from zoo.data.sources import Data
from zoo.errors import ZooError

LONG_TEXT_CHARACTERS = 20_000  # a longer text gives its end to validation; a shorter one goes whole to one split


@dataclass(frozen=True)
class Document:
    """A row that is not blank, with a digest of its content."""

    row: Row
    record: Record | None
    digest: bytes
    length: int
    """The characters of a text. Any other row counts as 1, since it is never divided."""

    @property
    def is_unanswered(self) -> bool:
        """Whether the row is a pair with a blank completion."""
        return isinstance(self.record, Pair) and self.record.is_unanswered

    @property
    def chat_digest(self) -> bytes:
        """The digest under a chat template, where a pair equals the conversation that it stands for."""
        if isinstance(self.record, Pair):
            return _compute_digest([_serialize_record(self.record.build_conversation())], self.row)[0]
        return self.digest


class DatasetSummary:
    """What one pass over `data` shows: its format, its digest, and any malformed row, before other work starts.

    Args:
        data: The dataset.
        accepts_any_columns: Whether rows need no dataset format, because a trainer encodes them itself.

    Raises:
        ZooError: If a row is malformed, the dataset is empty, or it mixes plain text with examples.
    """

    def __init__(self, data: Data, *, accepts_any_columns: bool = False) -> None:
        self.data = data
        self.accepts_any_columns = accepts_any_columns
        self.dataset_format: Literal["text", "pair", "chat", "custom"] = "custom" if accepts_any_columns else "text"
        self.format_names: dict[str, None] = {}
        """The names of the rows' formats, as an ordered set."""
        self.unused_columns: dict[str, None] = {}
        self.row_count = 0
        self.unanswered_count = 0
        """The rows that are skipped because their completion is blank."""
        self.needs_chat_template = False
        self.has_long_text = False
        self.lowest_draws: dict[bool, list[float]] = {False: [], True: []}
        """The two lowest draws of any document, without and with a chat template."""

        digest = hashlib.blake2b(digest_size=16)
        for document in self._read_documents():
            if document.is_unanswered:
                self.unanswered_count += 1
                continue
            digest.update(document.digest)
            self._add_document(document)
        if not self.row_count:
            raise ZooError(f"{data} has only blank completions." if self.unanswered_count else f"{data} is empty.")
        self.digest = digest.hexdigest()

    def iterate_documents(self) -> Iterator[Document]:
        """Yield each row that is not blank, and does not have a blank completion."""
        return (document for document in self._read_documents() if not document.is_unanswered)

    def _read_documents(self) -> Iterator[Document]:
        for row in self.data:
            if self.accepts_any_columns:
                pieces = row.iterate_chunks() if row.file else [json.dumps(row.fields, default=_serialize_value)]
                yield Document(row, None, _compute_digest(pieces, row)[0], 1)
            elif (record := parse_record(row)) is not None:
                yield Document(row, record, _compute_digest([_serialize_record(record)], row)[0], 1)
            else:
                digest, length = _compute_digest(row.iterate_chunks(), row)
                if length:
                    yield Document(row, None, digest, length)

    def compute_training_length(self, document: Document, validation_fraction: float, as_chat: bool) -> int:
        """Return how much of `document.length` is for training. The rest, its end, is for validation.

        The result depends only on the content, so copies of a document are on the same side. `as_chat` says whether
        pairs go through a chat template.
        """
        lowest_draws = self.lowest_draws[as_chat]
        if self.dataset_format == "text" and (document.length >= LONG_TEXT_CHARACTERS or len(lowest_draws) == 1):
            return int(document.length * (1 - validation_fraction))
        draw = _compute_draw(document.chat_digest if as_chat else document.digest)
        if validation_fraction and not self.has_long_text and draw in lowest_draws:
            return 0 if draw == lowest_draws[0] else document.length  # neither split stays empty
        return 0 if draw < validation_fraction else document.length

    def _add_document(self, document: Document) -> None:
        if not self.accepts_any_columns:
            self._add_format(document)
        self.row_count += 1
        self.has_long_text |= document.length >= LONG_TEXT_CHARACTERS
        for as_chat, digest in ((False, document.digest), (True, document.chat_digest)):
            self.lowest_draws[as_chat] = sorted({*self.lowest_draws[as_chat], _compute_draw(digest)})[:2]

    def _add_format(self, document: Document) -> None:
        row_format = detect_format(document.row)
        if self.row_count and (row_format is TEXT_FORMAT) != (self.dataset_format == "text"):
            raise ZooError(
                f"{document.row.location} has the format {row_format.name}, and earlier rows have "
                f"{', '.join(self.format_names)}. Train on plain text and on examples separately."
            )
        if "completion" in row_format.required_columns and str(document.row.fields.get("label")).lower() == "false":
            raise ZooError(f'{document.row.location}: "label" is false, which marks a bad completion. Remove the row.')
        self.format_names[row_format.name] = None
        used_columns = (*row_format.required_columns, *row_format.optional_columns)
        self.unused_columns |= {name: None for name in document.row.fields if name not in used_columns}
        if isinstance(document.record, Conversation):
            self.dataset_format = "chat"
            self.needs_chat_template = True
        elif isinstance(document.record, Pair):
            self.dataset_format = "chat" if self.dataset_format == "chat" else "pair"
            self.needs_chat_template |= document.record.is_instruction


def _serialize_record(record: Record) -> str:
    """Return the text whose digest identifies `record`. Stored runs depend on it, so it must not change."""
    if isinstance(record, Pair):
        has_extra_fields = record.system or record.is_instruction
        extra_fields = [record.system, record.is_instruction] if has_extra_fields else []
        return repr([record.prompt, record.completion, *extra_fields])
    if record.tools or record.template_kwargs:
        return repr([record.messages, record.tools, record.template_kwargs])
    return repr(record.messages)


def _serialize_value(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _compute_digest(pieces: Iterable[str], row: Row) -> tuple[bytes, int]:
    """Return the digest of a text and its length, which is 0 if the text is blank."""
    digest = hashlib.blake2b(digest_size=8)
    length = 0
    is_blank = True
    for piece in pieces:
        try:
            digest.update(piece.encode())
        except UnicodeEncodeError:
            raise ZooError(f"{row.location}: the text is not valid Unicode.") from None
        length += len(piece)
        is_blank = is_blank and not piece.strip()
    return digest.digest(), 0 if is_blank else length


def _compute_draw(digest: bytes) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on `digest`."""
    return int.from_bytes(digest) / 2**64


def iterate_split_chunks(row: Row, training_length: int) -> Iterator[tuple[bool, str]]:
    """Yield the text of `row` in chunks, each with whether it is for validation."""
    for chunk in row.iterate_chunks():
        if training_chunk := chunk[:training_length]:
            yield False, training_chunk
        if validation_chunk := chunk[training_length:]:
            yield True, validation_chunk
        training_length -= len(training_chunk)
