"""Formats log-probabilities as OpenAI's API returns them."""

from collections.abc import Sequence
from typing import Any

from zoo.generation.completion import Logprob
from zoo.generation.request import Request
from zoo.generation.text import Detokenizer

MIN_LOGPROB = -9999.0  # JSON has no -inf


class LogprobFormatter:
    """Formats tokens of the vocabulary `token_bytes`. With `includes_ids`, each token's entry also has its `id`."""

    def __init__(self, token_bytes: list[bytes], includes_ids: bool) -> None:
        self._token_bytes = token_bytes
        self._includes_ids = includes_ids

    def format_entries(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        """Return one object per token, which is the format of chat completions."""
        return [
            self._format_entry(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._format_entry(token_id, logprob) for token_id, logprob in entry.top.items()]}
            for entry in logprobs
        ]

    def format_columns(
        self, logprobs: Sequence[Logprob], text_offsets: list[int], first_token_id: int | None = None
    ) -> dict[str, Any]:
        """Return one list per attribute, which is the format of text completions.

        `first_token_id` is the first token of an echoed prompt, which has no log-probability.
        """
        columns: dict[str, list[Any]] = {
            "tokens": [self._format_token(entry.token_id) for entry in logprobs],
            "token_logprobs": [max(entry.logprob, MIN_LOGPROB) for entry in logprobs],
            "top_logprobs": [self._format_top_logprobs(entry) for entry in logprobs],
        }
        if first_token_id is not None:
            columns["tokens"].insert(0, self._format_token(first_token_id))
            columns["token_logprobs"].insert(0, None)
            columns["top_logprobs"].insert(0, None)
        columns["text_offset"] = text_offsets
        if self._includes_ids:
            columns["content"] = self.format_entries(logprobs)
        return columns

    def _format_top_logprobs(self, entry: Logprob) -> dict[str, float]:
        """Return the top alternatives and the sampled token. Of two tokens with one text, the more probable stays."""
        top_logprobs: dict[str, float] = {}
        for token_id, logprob in [*entry.top.items(), (entry.token_id, entry.logprob)]:
            top_logprobs.setdefault(self._format_token(token_id), max(logprob, MIN_LOGPROB))
        return top_logprobs

    def _format_entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        entry = {
            "token": self._format_token(token_id),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(self._get_bytes(token_id)),
        }
        return entry | {"id": token_id} if self._includes_ids else entry

    def _format_token(self, token_id: int) -> str:
        return self._get_bytes(token_id).decode(errors="backslashreplace")

    def _get_bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id] if token_id < len(self._token_bytes) else b""  # a padded vocabulary


class TextOffsets:
    """Computes the index of the character at which each token starts, in `echoed_prompt` followed by the output."""

    def __init__(self, request: Request, echoed_prompt: str) -> None:
        self._tokenizer = request.config.model.tokenizer
        self._prompt_ids = request.prompt_ids
        self._echoed_prompt = echoed_prompt
        self._detokenizer = Detokenizer(self._tokenizer, request.prompt_ids, request.config.options.skip_special)
        self._output_offset = len(echoed_prompt)

    def add_output_tokens(self, token_ids: list[int]) -> list[int]:
        """Return the offsets of the output's next tokens."""
        offsets = []
        for token_id in token_ids:
            offsets.append(self._output_offset)
            self._output_offset += len(self._detokenizer.add_tokens([token_id]))
        return offsets

    def list_prompt_offsets(self) -> list[int]:
        """Return the offsets of the prompt's tokens. A special token that the tokenizer added has no width."""
        names_by_id = {token_id: name for name, token_id in self._tokenizer.special_tokens.items()}
        detokenizer = Detokenizer(self._tokenizer, [], skip_special=False)
        offsets = []
        offset = 0
        for token_id in self._prompt_ids:
            offsets.append(min(offset, len(self._echoed_prompt)))
            special_name = names_by_id.get(token_id)
            if special_name is None or self._echoed_prompt.startswith(special_name, offset):
                offset += len(detokenizer.add_tokens([token_id]))
        return offsets
