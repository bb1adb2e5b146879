"""Tokenizers that need no files."""

from collections.abc import Sequence

import zoo


class ByteTokenizer(zoo.Tokenizer):
    """One token for each of the 256 bytes of UTF-8. The BOS token is the newline, and there is no EOS token."""

    vocab_size = 256
    start_id = ord("\n")

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        return bytes(int(token_id) for token_id in ids if 0 <= token_id < 256).decode(errors="replace")

    def token_bytes(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)]


class IdTokenizer(zoo.Tokenizer):
    """Writes token ids as numbers, "5 17 3". It is the placeholder for a checkpoint that has no tokenizer."""

    lossless = False
    reads_text = False

    def __init__(self, vocab_size: int, *, start_id: int | None = None, end_ids: tuple[int, ...] = ()) -> None:
        self.vocab_size = vocab_size
        self.start_id = start_id
        self.end_ids = end_ids

    def encode(self, text: str) -> list[int]:
        if not all(word.isdecimal() for word in text.split()):
            raise zoo.ZooError('this model has no tokenizer for text. Pass token ids, or set one: tokenizer = "gpt2".')
        return [int(word) for word in text.split()]

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        return " ".join(str(int(token_id)) for token_id in ids if 0 <= token_id < self.vocab_size)
