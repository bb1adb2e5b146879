"""The base class of the `tokenizer` kind."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

FINGERPRINT_TEXT = "The 3 quick foxes' den —\n  naïve? 1984"


class Tokenizer:
    """Converts text to token ids below `vocab_size`, and back.

    A special token that is written out in the text, such as "<|endoftext|>", is encoded as that token. A tokenizer
    that reads files declares the option `source: zoo.Location`, and writes the files again in `save`.
    """

    vocab_size: int
    """One more than the largest token id."""

    start_id: int | None = None
    """The BOS id: the token that an empty prompt, or the decoder of an encoder-decoder model, starts from."""

    end_ids: Sequence[int] = ()
    """The EOS ids: generation stops at any of them."""

    special_tokens: Mapping[str, int] = MappingProxyType({})
    """The id of each special token, by its text."""

    lossless: bool = True
    """Whether decoding returns exactly the text that was encoded."""

    chat_template: str | None = None
    """The Jinja chat template, in the format that transformers uses."""

    template_tokens: Mapping[str, str] = MappingProxyType({})
    """The chat template's token variables, such as `bos_token` and `eos_token`."""

    reads_text: bool = True
    """False for a placeholder tokenizer that accepts only token ids."""

    is_blank: bool = False
    """Whether the vocabulary is untrained. Training then calls `learn` first."""

    def encode(self, text: str) -> list[int]:
        """Return the ids of a complete text, with any BOS and EOS tokens that the model expects around it."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        """Return the text of `ids`, without special tokens if `skip_special` is set.

        Ids outside the vocabulary are skipped, and an incomplete UTF-8 character becomes U+FFFD.
        """
        raise NotImplementedError

    def encode_piece(self, text: str, special: bool = True) -> list[int]:
        """Return the ids of `text` with no BOS or EOS token added.

        With `special=False`, the text of a special token is encoded as ordinary text.
        """
        return self.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of ordinary text that continues earlier text, so that their `token_bytes` join to `text`.

        Override it if `encode_piece` inserts a prefix space, as SentencePiece does.
        """
        return self.encode_piece(text, special=False)

    def encode_segments(self, segments: Iterable[str | int]) -> list[int]:
        """Return the ids of a sequence of ordinary texts and special token ids, such as a rendered chat.

        The result equals `encode_piece` of the joined text, except that no string yields a special token.
        """
        token_ids = []
        for segment in segments:
            if isinstance(segment, int):
                token_ids.append(segment)
            elif segment:
                token_ids += self.encode_piece(segment, special=False)
        return token_ids

    def token_bytes(self) -> list[bytes]:
        """Return the bytes that each id appends to a text, for constrained decoding.

        Override it if a token can hold part of a UTF-8 character.
        """
        return [self.decode([token_id]).encode() for token_id in range(self.vocab_size)]

    def save(self, folder: Path) -> None:
        """Write the files with which the tokenizer opens from the directory `folder` with no network."""

    def learn(self, texts: Iterable[str], folder: Path) -> None:
        """Train a vocabulary on `texts`, and write its files into the directory `folder`.

        The tokenizer is then constructed again with that directory as its `source`.
        """
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return a digest that is equal only for tokenizers that produce the same ids."""
        try:
            sample_ids = self.encode_piece(FINGERPRINT_TEXT)
        except ValueError:  # The vocabulary lacks one of its characters.
            sample_ids = []
        description = repr((self.token_bytes(), sample_ids))
        return hashlib.blake2b(description.encode(), digest_size=8).hexdigest()
