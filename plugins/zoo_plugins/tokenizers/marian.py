"""The tokenizer of Marian translation models, on SentencePiece."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import zoo
from zoo.plugin_api import import_optional
from zoo_plugins.tokenizers.hub_backend import SPACE_MARKER
from zoo_plugins.tokenizers.hub_config import get_start_and_end_ids, read_special_token_ids

FILE_NAMES = ("source.spm", "target.spm", "vocab.json")
TEMPLATE_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
SPECIAL_TOKEN = re.compile(f"({'|'.join(TEMPLATE_TOKENS.values())})")
LANGUAGE_CODE = re.compile(r">>.*?<<")


class MarianTokenizer(zoo.Tokenizer):
    """Marian's two SentencePiece models and shared vocabulary.

    `encode` uses the source language's model. `encode_piece`, which encodes the decoder's text, uses the target's.
    """

    example_options = {"source": str(Path(__file__).with_name("marian_example"))}
    lossless = False
    template_tokens = TEMPLATE_TOKENS

    def __init__(self, *, source: zoo.Location = ".") -> None:
        sentencepiece = import_optional("sentencepiece", "sentencepiece")
        files = zoo.Files.open_location(source)
        if files.read_json("tokenizer_config.json").get("separate_vocabs"):
            raise zoo.ZooError(f"{files}: separate_vocabs is true, which is not implemented.")
        self.file_contents = {name: files.fetch_file(name).read_bytes() for name in FILE_NAMES}
        self.vocabulary: dict[str, int] = files.read_json("vocab.json")
        try:
            self.source_model = sentencepiece.SentencePieceProcessor(model_proto=self.file_contents["source.spm"])
            self.target_model = sentencepiece.SentencePieceProcessor(model_proto=self.file_contents["target.spm"])
            self.special_tokens = {token: self.vocabulary[token] for token in TEMPLATE_TOKENS.values()}
        except (KeyError, RuntimeError) as error:
            raise zoo.ZooError(f"{files} does not have valid Marian tokenizer files: {error!r}.") from None
        self.tokens_by_id = {token_id: token for token, token_id in self.vocabulary.items()}
        self.vocab_size = max(self.tokens_by_id) + 1
        self.ids = {"eos_token_id": self.vocabulary["</s>"], "decoder_start_token_id": self.vocabulary["<pad>"]}
        self.ids |= read_special_token_ids(files)
        self.start_id, self.end_ids = get_start_and_end_ids(self.ids)

    def encode(self, text: str) -> list[int]:
        return [*self._encode_text(text, self.source_model, special=True), self.vocabulary["</s>"]]

    def encode_piece(self, text: str, special: bool = True) -> list[int]:
        return self._encode_text(text, self.target_model, special)

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        tokens = (self.tokens_by_id.get(int(token_id), "") for token_id in ids)
        text = "".join(token for token in tokens if not (skip_special and token in self.special_tokens))
        return text.replace(SPACE_MARKER, " ").removeprefix(" ")

    def token_bytes(self) -> list[bytes]:
        tokens = (self.tokens_by_id.get(token_id, "") for token_id in range(self.vocab_size))
        return [token.replace(SPACE_MARKER, " ").encode() for token in tokens]

    def save(self, folder: Path) -> None:
        for name, content in self.file_contents.items():
            (folder / name).write_bytes(content)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MarianTokenizer"}))
        (folder / "generation_config.json").write_text(json.dumps(self.ids, indent=2))

    def _encode_text(self, text: str, model: Any, special: bool) -> list[int]:
        tokens = []
        for segment in SPECIAL_TOKEN.split(text) if special else [text]:
            if special and segment in self.special_tokens:
                tokens.append(segment)
                continue
            if language_code := LANGUAGE_CODE.match(segment):  # It selects a multilingual model's target language.
                tokens.append(language_code[0])
                segment = segment[language_code.end() :]
            tokens += model.encode(segment, out_type=str)
        return [self.vocabulary.get(token, self.vocabulary["<unk>"]) for token in tokens]
