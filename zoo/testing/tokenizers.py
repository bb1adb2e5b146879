"""Checks of tokenizers."""

import tempfile
from contextlib import suppress
from typing import Any

from zoo.errors import ZooError
from zoo.generation.text import Detokenizer
from zoo.interfaces.tokenizer import Tokenizer
from zoo.pretrained.loading import load
from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest

SAMPLE_TEXTS = (
    "Hello, world!",
    "1 2 3",
    "  two  Spaces\n\n\ta tab\r\n ",
    "naïve café, 中文, 🙂👍🏽",
    "{x: [1.5e-3]}",
    "a",
    "",
)


def gives_ids_in_its_vocabulary(part: PartUnderTest) -> None:
    """`encode` returns a list of ints below `vocab_size`."""
    tokenizer = part.model.tokenizer
    ids_by_text = _encode_sample_texts(tokenizer)
    assert_true(any(ids_by_text.values()), "It encodes none of the sample texts.")
    for text, token_ids in ids_by_text.items():
        is_valid = isinstance(token_ids, list) and all(
            type(token_id) is int and 0 <= token_id < tokenizer.vocab_size for token_id in token_ids
        )
        assert_true(
            is_valid,
            f"{text!r} gives {token_ids}, expected a list of ints below vocab_size={tokenizer.vocab_size}.",
        )


def round_trips_if_lossless(part: PartUnderTest) -> None:
    """If the tokenizer declares `lossless`, decoding returns exactly the text that was encoded."""
    tokenizer = part.model.tokenizer
    if not tokenizer.lossless:
        return
    for text in _encode_sample_texts(tokenizer):
        decoded_text = tokenizer.decode(tokenizer.encode_piece(text))
        assert_true(decoded_text == text, f"{text!r} decodes as {decoded_text!r}. Fix that, or set lossless = False.")


def streams_the_same_text(part: PartUnderTest) -> None:
    """Decoding token by token gives the same text as decoding all tokens at once."""
    tokenizer = part.model.tokenizer
    for token_ids in _encode_sample_texts(tokenizer).values():
        detokenizer = Detokenizer(tokenizer, [], skip_special=False)
        streamed_text = ""
        for length, token_id in enumerate(token_ids, 1):
            streamed_text += detokenizer.add_tokens([token_id], length == len(token_ids))
        assert_true(
            streamed_text == tokenizer.decode(token_ids),
            f"Token by token it gives {streamed_text!r}. Decode an incomplete character as U+FFFD.",
        )


def saves_and_loads(part: PartUnderTest) -> None:
    """The tokenizer of a saved model gives the same token ids."""
    overrides: dict[str, Any] = {"tokenizer": part.part} if isinstance(part.part, type) else {}
    with tempfile.TemporaryDirectory() as directory:
        part.model.save(directory)
        loaded_tokenizer = load(directory, registry=part.registry, **overrides).tokenizer
        assert_true(
            _encode_sample_texts(loaded_tokenizer) == _encode_sample_texts(part.model.tokenizer),
            "It gives different token ids after saving and loading.",
        )


def _encode_sample_texts(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Return the token ids of each sample text. A tokenizer may reject a text with `ZooError`."""
    ids_by_text = {}
    for text in SAMPLE_TEXTS:
        with suppress(ZooError):
            ids_by_text[text] = tokenizer.encode(text)
    return ids_by_text
