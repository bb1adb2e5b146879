"""GPT-2's tokenizer, on tiktoken."""

from collections.abc import Sequence
from pathlib import Path

import tiktoken
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

import zoo
from zoo_plugins.tokenizers.alphabet import decode_byte_level_token

DEFAULT_SOURCE = "openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e"
END_OF_TEXT_ID = 50256


class GPT2Tokenizer(zoo.Tokenizer):
    """GPT-2's byte-level BPE, on tiktoken. It is exact for this vocabulary only; for others use `hub`."""

    vocab_size = END_OF_TEXT_ID + 1
    start_id = END_OF_TEXT_ID
    end_ids = (END_OF_TEXT_ID,)
    special_tokens = {ENDOFTEXT: END_OF_TEXT_ID}
    template_tokens = {"bos_token": ENDOFTEXT, "eos_token": ENDOFTEXT}

    def __init__(self, *, source: zoo.Location = DEFAULT_SOURCE) -> None:
        files = zoo.Files.open_location(source)
        self.file_contents = {name: files.fetch_file(name).read_bytes() for name in ("vocab.json", "merges.txt")}
        vocabulary = files.read_json("vocab.json")
        if len(vocabulary) != self.vocab_size or vocabulary.pop(ENDOFTEXT, None) != END_OF_TEXT_ID:
            raise ValueError(f'{files} does not have GPT-2\'s vocabulary. Use the tokenizer "hub".')
        ranks = {decode_byte_level_token(token): rank for token, rank in vocabulary.items()}
        self.encoding = tiktoken.Encoding(
            "gpt2-from-files", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=self.special_tokens
        )

    def encode(self, text: str) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")

    def encode_piece(self, text: str, special: bool = True) -> list[int]:
        return self.encode(text) if special else self.encoding.encode_ordinary(text)

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        id_limit = END_OF_TEXT_ID if skip_special else self.vocab_size
        return self.encoding.decode([int(token_id) for token_id in ids if 0 <= token_id < id_limit])

    def token_bytes(self) -> list[bytes]:
        return self.encoding.decode_tokens_bytes(range(self.vocab_size))

    def save(self, folder: Path) -> None:
        for name, content in self.file_contents.items():
            (folder / name).write_bytes(content)
