"""Tokenizers whose vocabulary is trained on the training data, and then sets `vocab_size`."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import tokenizers
from pydantic import Field
from tokenizers import decoders, models, pre_tokenizers, trainers

import zoo
from zoo_plugins.tokenizers.hub import HubTokenizer

END_OF_TEXT = "<|endoftext|>"
MAX_BPE_TRAINING_CHARACTERS = 50_000_000  # Bounds the trainer's memory.


class CharTokenizer(zoo.Tokenizer):
    """One token for each character in the training data. Before training, the vocabulary is ASCII."""

    def __init__(self, *, source: zoo.Location | None = None) -> None:
        self.is_blank = source is None
        if source is None:
            self.vocabulary = {chr(code_point): code_point for code_point in range(128)}
        else:
            self.vocabulary = (
                zoo.Files.open_location(source).read_json("tokenizer.json").get("model", {}).get("vocab") or {}
            )
        if not self.vocabulary:
            raise ValueError(f"{source} has no tokenizer.json with a character vocabulary.")
        self.characters = sorted(self.vocabulary, key=self.vocabulary.__getitem__)
        self.vocab_size = len(self.vocabulary)
        self.start_id = self.vocabulary.get("\n")

    def learn(self, texts: Iterable[str], folder: Path) -> None:
        characters = set[str]()
        for text in texts:
            characters.update(text)
        _write_character_vocabulary(sorted(characters), folder)

    def encode(self, text: str) -> list[int]:
        try:
            return [self.vocabulary[character] for character in text]
        except KeyError as error:
            raise zoo.ZooError(f"the character {error} is not in this model's vocabulary.") from None

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        return "".join(self.characters[token_id] for token_id in ids if 0 <= token_id < self.vocab_size)

    def save(self, folder: Path) -> None:
        _write_character_vocabulary(self.characters, folder)


class BPETokenizer(HubTokenizer):
    """A byte-level BPE of up to `size` tokens, trained on the data. Before training, it has only the bytes."""

    example_options = {}

    def __init__(
        self, *, size: Annotated[int, Field(ge=257, le=2**20)] = 4096, source: zoo.Location | None = None
    ) -> None:
        self.size = size
        self.is_blank = source is None
        if source is not None:
            super().__init__(source=source)
            return
        with tempfile.TemporaryDirectory() as untrained_directory:
            self.learn([], Path(untrained_directory))
            super().__init__(source=untrained_directory)

    def learn(self, texts: Iterable[str], folder: Path) -> None:
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=self.size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(_limit_characters(texts, MAX_BPE_TRAINING_CHARACTERS), trainer)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}))

    def fingerprint(self) -> str:
        return f"{self.size}-{super().fingerprint()}"


def _limit_characters(texts: Iterable[str], max_characters: int) -> Iterator[str]:
    character_count = 0
    for text in texts:
        yield text
        character_count += len(text)
        if character_count >= max_characters:
            return


def _write_character_vocabulary(characters: list[str], directory: Path) -> None:
    vocabulary = {character: token_id for token_id, character in enumerate(characters)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.decoder = decoders.Fuse()
    backend.save(str(directory / "tokenizer.json"))
