"""Adapts a `zoo.Tokenizer` to the interface of llguidance's `TokenizerWrapper`."""

import re
from collections.abc import Sequence
from functools import cached_property

import zoo


class GrammarVocabulary:
    """The vocabulary as a grammar sees it. llguidance dictates the attribute names.

    Args:
        tokenizer: The model's tokenizer.
        end_tokens: The ids that end the output. They never stand for text.
        textual_special_tokens: The names of the special tokens that match their own spelling in the grammar.
    """

    bos_token_id = None

    def __init__(
        self, tokenizer: zoo.Tokenizer, end_tokens: Sequence[int], textual_special_tokens: Sequence[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._textual_ids = {
            name: token_id
            for name, token_id in tokenizer.special_tokens.items()
            if name in textual_special_tokens and token_id not in end_tokens
        }
        self._textual_pattern = re.compile(f"({'|'.join(map(re.escape, self._textual_ids)) or '(?!)'})")
        self.tokens = list(tokenizer.token_bytes())
        for name, token_id in self._textual_ids.items():
            self.tokens[token_id] = name.encode()
        self.eos_token_id = end_tokens[0]
        special_ids = {*tokenizer.special_tokens.values(), *end_tokens}
        self.special_token_ids = sorted(special_ids - set(self._textual_ids.values()))

    def __call__(self, text: str) -> list[int]:
        """Return tokens whose bytes are exactly `text`, which the grammar forces."""
        token_ids = []
        # llguidance probes with `bytes`, and passes strings once that has raised.
        for index, piece in enumerate(self._textual_pattern.split(text)):
            if index % 2:
                token_ids.append(self._textual_ids[piece])
            elif piece:
                token_ids += self._encode_text(piece)
        return token_ids

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        special_ids = set(self.special_token_ids)
        return {token: token_id for token_id, token in enumerate(self.tokens) if token_id not in special_ids}

    def _encode_text(self, text: str) -> list[int]:
        token_ids = self._tokenizer.encode_continuation(text)
        is_exact = b"".join(self.tokens[token_id] for token_id in token_ids) == text.encode()
        if is_exact and set(token_ids).isdisjoint(self.special_token_ids):
            return token_ids
        return self._encode_longest_matches(text)

    def _encode_longest_matches(self, text: str) -> list[int]:
        """Encode text that the tokenizer itself would change, for example by a prefix space or by normalization."""
        data = text.encode()
        max_token_length = max(map(len, self._ids_by_bytes))
        token_ids = []
        while data:
            prefixes = (data[:length] for length in range(min(len(data), max_token_length), 0, -1))
            token = next((prefix for prefix in prefixes if prefix in self._ids_by_bytes), None)
            if token is None:
                raise ValueError(f"the tokenizer cannot encode {text!r}, which the constraint requires.")
            token_ids.append(self._ids_by_bytes[token])
            data = data[len(token) :]
        return token_ids
