"""Closes the reasoning of a constrained chat response early enough for the constrained part to fit."""

import torch
from torch import Tensor

from zoo.generation.text import REPLACEMENT_CHARACTER, find_partial_match
from zoo.interfaces.decoding import Processor
from zoo.interfaces.tokenizer import Tokenizer


class ReasoningLimit(Processor):
    """Forces `end_marker` once the reasoning has used half of `max_new_tokens`.

    The response is reasoning if it starts with `start_marker`, which is empty if the prompt has opened the reasoning.
    """

    order = 34

    def __init__(
        self, tokenizer: Tokenizer, prompt_length: int, max_new_tokens: int, *, start_marker: str, end_marker: str
    ) -> None:
        self._tokenizer = tokenizer
        self._prompt_length = prompt_length
        self._max_reasoning_tokens = max_new_tokens // 2
        self._start_marker = start_marker
        self._end_marker = end_marker

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] - self._prompt_length < self._max_reasoning_tokens:
            return logits
        for row_logits, output_ids in zip(logits, token_ids[:, self._prompt_length :].tolist(), strict=True):
            text = self._tokenizer.decode(output_ids)
            is_in_reasoning = text.startswith(self._start_marker) and self._end_marker not in text
            if is_in_reasoning and not text.endswith(REPLACEMENT_CHARACTER):
                row_logits.fill_(-torch.inf)
                row_logits[self._get_next_marker_token(text)] = 0
        return logits

    def _get_next_marker_token(self, text: str) -> int:
        if self._end_marker in self._tokenizer.special_tokens:
            return self._tokenizer.special_tokens[self._end_marker]
        emitted_length = len(text) - find_partial_match(text, [self._end_marker])
        return self._tokenizer.encode_continuation(self._end_marker[emitted_length:])[0]
