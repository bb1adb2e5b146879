"""Trains the vocabulary of an untrained tokenizer, on the training split alone."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from zoo.data.records import Conversation
from zoo.data.summary import DatasetSummary, Document, iterate_split_chunks
from zoo.filesystem import get_cache_directory, write_atomically
from zoo.interfaces.tokenizer import Tokenizer
from zoo.pretrained.model import Model

PAIR_ROLES = "system user assistant"  # a chat template may print them


def learn_vocabulary(
    model: Model, summaries: Sequence[DatasetSummary], validation_fraction: float, chat_template: str | None
) -> Path:
    """Return a cache directory with the files of the model's tokenizer, trained on the training split.

    Validation text would make its own compression look better than it is. It contributes only single characters, and
    only those that the tokenizer could not encode otherwise.

    Args:
        model: A model whose tokenizer is blank.
        summaries: The training data, and then any separate validation data.
        validation_fraction: The fraction of the training data that is held out.
        chat_template: The chat template that will be applied, if any.
    """
    blank_tokenizer = model.tokenizer
    digests = [summary.digest for summary in summaries]
    key = repr([digests, validation_fraction, chat_template, blank_tokenizer.fingerprint()])
    directory = get_cache_directory("vocabularies") / hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    if directory.is_dir():
        return directory

    def iterate_training_texts() -> Iterator[str]:
        for document in summaries[0].iterate_documents():
            length = summaries[0].compute_training_length(document, validation_fraction, chat_template is not None)
            yield from _iterate_texts(summaries[0], document, length)
        yield "\n"

    characters = set(chat_template + PAIR_ROLES if chat_template else "")
    for summary in summaries:
        for document in summary.iterate_documents():
            for text in _iterate_texts(summary, document, document.length):
                characters.update(text)
    with write_atomically(directory, overwrite=True) as temporary_path:
        temporary_path.mkdir()
        blank_tokenizer.learn(iterate_training_texts(), temporary_path)
        tokenizer = model.variant["tokenizer"].create_part({}, source=str(temporary_path))
        missing_characters = [character for character in sorted(characters) if not _can_encode(tokenizer, character)]
        if missing_characters:
            blank_tokenizer.learn(chain(missing_characters, iterate_training_texts()), temporary_path)
    return directory


def _iterate_texts(summary: DatasetSummary, document: Document, length: int) -> Iterator[str]:
    """Yield the texts in the first `length` of `document.length`."""
    if summary.dataset_format == "text":
        yield from (text for is_rest, text in iterate_split_chunks(document.row, length) if not is_rest)
    elif not length:
        return
    elif document.record is not None:
        record = document.record
        conversation = record if isinstance(record, Conversation) else record.build_conversation()
        for message in conversation.messages:
            yield message["content"]
            if isinstance(record, Conversation):
                yield from (_format_value(value) for key, value in message.items() if key != "content")
        if conversation.tools:
            yield _format_value(conversation.tools)
    elif document.row.file is not None:
        yield from document.row.iterate_chunks()
    else:
        yield from map(_format_value, document.row.fields.values())


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _can_encode(tokenizer: Tokenizer, character: str) -> bool:
    try:
        tokenizer.encode_piece(character)
    except ValueError:
        return False
    return True
