"""Logits processors that force tokens at fixed positions of the output."""

from collections.abc import Sequence

import torch
from torch import Tensor

import zoo
from zoo_plugins.constraints.biases import validate_token_ids

Token = int | str  # an id, or a string that encodes to one token


class ForcedTokens(zoo.Processor):
    """Forces the output to start with these token ids."""

    order = 35

    def __init__(self, vocab_size: int, prompt_length: int, *, forced_tokens: list[int]) -> None:
        self.forced_ids = validate_token_ids(forced_tokens, vocab_size)
        self.start_position = prompt_length

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        index = token_ids.shape[1] - self.start_position
        if 0 <= index < len(self.forced_ids):
            logits.fill_(-torch.inf)
            logits[:, self.forced_ids[index]] = 0
        return logits

    def get_forced_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Return the forced tokens that follow `token_ids`."""
        index = len(token_ids) - self.start_position
        return self.forced_ids[index:] if index >= 0 else []


class FirstToken(ForcedTokens):
    """Forces the output's first token, given as an id or a string (transformers: forced_bos_token_id)."""

    def __init__(self, tokenizer: zoo.Tokenizer, vocab_size: int, prompt_length: int, *, first_token: Token) -> None:
        super().__init__(vocab_size, prompt_length, forced_tokens=[_resolve_token(tokenizer, first_token)])


class LastToken(ForcedTokens):
    """Forces the last token of an output that reaches max_new_tokens (transformers: forced_eos_token_id)."""

    order = 36

    def __init__(
        self, tokenizer: zoo.Tokenizer, vocab_size: int, prompt_length: int, max_new_tokens: int, *, last_token: Token
    ) -> None:
        last_position = prompt_length + max_new_tokens - 1
        super().__init__(vocab_size, last_position, forced_tokens=[_resolve_token(tokenizer, last_token)])


def _resolve_token(tokenizer: zoo.Tokenizer, token: Token) -> int:
    if isinstance(token, int):
        return token
    token_ids = tokenizer.encode_piece(token)
    if len(token_ids) != 1:
        raise ValueError(f"{token!r} must encode to one token, got {len(token_ids)}.")
    return token_ids[0]
