"""The tokenizer of a hub repository, on the `tokenizers` library."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

import zoo
from zoo_plugins.tokenizers.alphabet import decode_byte_level_token
from zoo_plugins.tokenizers.hub_backend import SPACE_MARKER, build_backend, describe_steps, remove_prefix_space
from zoo_plugins.tokenizers.hub_config import (
    TOKEN_ID_KEYS,
    TOKEN_ROLES,
    get_start_and_end_ids,
    read_chat_template,
    read_special_token_ids,
    read_tokenizer_config,
)

ROUND_TRIP_TEXT = "Mixed CASE,  two spaces\n\t{braces} naïve 中文 🙂"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class HubTokenizer(zoo.Tokenizer):
    """A model's tokenizer.json, with its special tokens and chat template. By default, that of the weights."""

    example_options = {"source": "EleutherAI/pythia-70m"}

    ids: dict[str, Any]
    """The special token ids, under the keys of generation_config.json."""

    model_max_length: int | None
    """The value in tokenizer_config.json, which is kept for transformers. Nothing is truncated to it."""

    def __init__(self, *, source: zoo.Location = ".") -> None:
        self.read_files(zoo.Files.open_location(source))
        self.start_id, self.end_ids = get_start_and_end_ids(self.ids)
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        self._added_tokens = self.backend.get_added_tokens_decoder()
        self.special_tokens = {token.content: index for index, token in self._added_tokens.items() if token.special}
        self.lossless = self.decode(self.encode_piece(ROUND_TRIP_TEXT)) == ROUND_TRIP_TEXT
        self._literal_backends: dict[tuple[str, ...], tokenizers.Tokenizer] = {}

    def read_files(self, files: zoo.Files) -> None:
        """Set `backend`, `chat_template`, `model_max_length`, `template_tokens` and `ids`."""
        config = read_tokenizer_config(files)
        self.backend = build_backend(files, config)
        self.chat_template = read_chat_template(files, config.options)
        self.model_max_length = config.options.get("model_max_length")
        tokens = config.default_tokens | {role: token.content for role, token in config.named_tokens.items()}
        self.template_tokens = {role: t for role, t in tokens.items() if self.backend.token_to_id(t) is not None}
        ids_by_role = {f"{role}_id": self.backend.token_to_id(token) for role, token in self.template_tokens.items()}
        self.ids = {key: ids_by_role[key] for key in TOKEN_ID_KEYS if key in ids_by_role}
        self.ids |= read_special_token_ids(files)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def encode_piece(self, text: str, special: bool = True) -> list[int]:
        if special:
            return self.backend.encode(text, add_special_tokens=False).ids
        return self._encode_literal(text)

    def encode_continuation(self, text: str) -> list[int]:
        return self._encode_literal(text, disabled_prepend_schemes=("always", "first"))

    def encode_segments(self, segments: Iterable[str | int]) -> list[int]:
        token_ids: list[int] = []
        pending_text = ""
        for segment in segments:
            if isinstance(segment, str):
                pending_text += segment
                continue
            if segment in self._added_tokens and self._added_tokens[segment].lstrip:
                pending_text = pending_text.rstrip()
            token_ids += self._encode_after_token(pending_text, token_ids[-1] if token_ids else None)
            token_ids.append(segment)
            pending_text = ""
        return token_ids + self._encode_after_token(pending_text, token_ids[-1] if token_ids else None)

    def decode(self, ids: Sequence[int], skip_special: bool = False) -> str:
        return self.backend.decode([int(token_id) for token_id in ids if token_id >= 0], skip_special)

    def token_bytes(self) -> list[bytes]:
        decoder = self.backend.decoder
        is_byte_level = decoder is not None and decoder.decode(["Ġa", "Ċ"]) == " a\n"

        def get_bytes(token_id: int) -> bytes:
            token = self.backend.id_to_token(token_id) or ""
            if token_id in self._added_tokens:
                return token.encode()
            if is_byte_level:
                return decode_byte_level_token(token)
            if byte_match := BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte_match[1])
            return token.replace(SPACE_MARKER, " ").encode()

        return [get_bytes(token_id) for token_id in range(self.vocab_size)]

    def save(self, folder: Path) -> None:
        options: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # Makes transformers use tokenizer.json unchanged.
            "added_tokens_decoder": {},  # Makes readers ignore legacy token files in the same directory.
            "chat_template": self.chat_template,
        }
        if self.model_max_length is not None:
            options["model_max_length"] = self.model_max_length
        for role, token in self.template_tokens.items():
            table = options if role in TOKEN_ROLES else options.setdefault("extra_special_tokens", {})
            table[role] = token
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2), encoding="utf-8")
        (folder / "generation_config.json").write_text(json.dumps(self.ids, indent=2), encoding="utf-8")

    def _encode_after_token(self, text: str, special_token_id: int | None) -> list[int]:
        if special_token_id is None:
            return self._encode_literal(text)
        if special_token_id in self._added_tokens and self._added_tokens[special_token_id].rstrip:
            text = text.lstrip()
        return self._encode_literal(text, disabled_prepend_schemes=("first",))

    def _encode_literal(self, text: str, disabled_prepend_schemes: tuple[str, ...] = ()) -> list[int]:
        """Encode special tokens as ordinary text, on a copy: reconfiguring `backend` would race with other threads."""
        if not self._has_prefix_space:
            disabled_prepend_schemes = ()
        if disabled_prepend_schemes not in self._literal_backends:
            description = self.backend.to_str()
            if disabled_prepend_schemes:
                description = json.dumps(remove_prefix_space(json.loads(description), disabled_prepend_schemes))
            literal_backend = tokenizers.Tokenizer.from_str(description)
            literal_backend.encode_special_tokens = True
            self._literal_backends[disabled_prepend_schemes] = literal_backend
        return self._literal_backends[disabled_prepend_schemes].encode(text, add_special_tokens=False).ids

    @cached_property
    def _has_prefix_space(self) -> bool:
        steps = describe_steps(self.backend.normalizer) + describe_steps(self.backend.pre_tokenizer)
        return remove_prefix_space(steps) != steps

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_literal_backends": {}}  # Pickling would reset their `encode_special_tokens`.
