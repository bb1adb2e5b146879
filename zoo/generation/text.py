"""Incremental text processing: detokenization, stop strings and guards.

Each stage returns the text that is final, and buffers the text that later tokens could still change.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Literal

from zoo.generation.prefix import compute_common_prefix_length
from zoo.interfaces.decoding import Guard
from zoo.interfaces.tokenizer import Tokenizer

GuardResult = Literal["blocked", "redacted"]

CONTEXT_TOKENS = 6  # preceding tokens to decode with a new one, because decoders strip the first leading space
REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """Decodes tokens incrementally as the continuation of `prompt`, and buffers incomplete UTF-8 sequences."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._token_ids = list(prompt[-CONTEXT_TOKENS:])
        self._emitted_text = self._decode_tokens(self._token_ids)

    def add_tokens(self, token_ids: Sequence[int], last: bool = False) -> str:
        """Return the text that `token_ids` add. With `last`, an incomplete character is returned as U+FFFD."""
        self._token_ids += token_ids
        text = self._decode_tokens(self._token_ids)
        complete_text = text if last else text.rstrip(REPLACEMENT_CHARACTER)
        delta = complete_text[compute_common_prefix_length(self._emitted_text, complete_text) :]
        if delta:
            self._emitted_text = complete_text
            if complete_text == text and len(self._token_ids) > 2 * CONTEXT_TOKENS:
                self._token_ids = self._token_ids[-CONTEXT_TOKENS:]
                self._emitted_text = self._decode_tokens(self._token_ids)
        return delta

    def _decode_tokens(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special=self._skip_special)


class StopStringFilter:
    """Truncates text before the first stop string, and buffers a suffix that could become one.

    Args:
        stop_strings: The strings that end the text.
        can_stop: Receives the text before a match. If it returns False, the match is ordinary text.
    """

    def __init__(self, stop_strings: Sequence[str], can_stop: Callable[[str], bool] | None = None) -> None:
        self._stop_strings = stop_strings
        self._can_stop = can_stop
        self._emitted_chunks: list[str] = []
        self._buffer = ""
        self._visibility: list[bool] = []  # one flag per character of the buffer
        self.has_stopped = False

    def filter_text(self, text: str, last: bool = False, is_visible: bool = True) -> str:
        """Return the text that is now known to precede any stop string.

        Text with `is_visible=False`, such as a skipped special token, is matched but never returned.
        """
        if not self._stop_strings:
            return text if is_visible else ""
        self._buffer += text
        self._visibility += [is_visible for _ in text]
        end = self._find_stop_index()
        self.has_stopped = end is not None
        if end is None:
            end = len(self._buffer) if last else find_partial_match(self._buffer, self._stop_strings)
        chunk = self._get_visible_text(end)
        self._emitted_chunks.append(chunk)
        self._buffer = self._buffer[end:]
        del self._visibility[:end]
        return chunk

    def _find_stop_index(self) -> int | None:
        for index in range(len(self._buffer)):
            if not self._buffer.startswith(tuple(self._stop_strings), index):
                continue
            if self._can_stop is None or self._can_stop("".join(self._emitted_chunks) + self._get_visible_text(index)):
                return index
        return None

    def _get_visible_text(self, end: int) -> str:
        return "".join(compress(self._buffer[:end], self._visibility))


def find_partial_match(text: str, patterns: Sequence[str]) -> int:
    """Return the start of the longest suffix of `text` that is a prefix of a pattern, or `len(text)` if none is."""
    max_pattern_length = max(map(len, patterns), default=0)
    for index in range(max(len(text) - max_pattern_length, 0), len(text)):
        suffix = text[index:]
        if any(pattern.startswith(suffix) for pattern in patterns):
            return index
    return len(text)


class GuardFilter:
    """Applies one guard, and buffers the text after the guard's safe prefix."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._buffer = ""
        self.guard_result: GuardResult | None = None

    def filter_text(self, text: str, last: bool = False) -> str:
        """Return the text that the guard has cleared, with matches redacted or truncated at the first block."""
        text = self._buffer + text
        safe_length = len(text) if last else self._guard.settled(text)
        spans = sorted(self._guard.find(text)) if safe_length else []
        for start, end in reversed(spans):
            if start < safe_length < end:
                safe_length = start
        self._buffer = text[safe_length:]

        filtered_text = ""
        position = 0
        for start, end in spans:
            if start >= safe_length:
                break
            if self._guard.action == "block":
                self._buffer = ""
                self.guard_result = "blocked"
                return text[:start]
            if start >= position:  # overlapping spans get one replacement
                filtered_text += text[position:start] + self._guard.replacement
            position = max(position, end)
            self.guard_result = "redacted"
        return filtered_text + text[position:safe_length]


class GuardChain:
    """Applies several guards in sequence."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._filters = [GuardFilter(guard) for guard in guards]

    @property
    def guard_result(self) -> GuardResult | None:
        """Whether any guard has blocked or, failing that, redacted text."""
        results = {guard_filter.guard_result for guard_filter in self._filters}
        if "blocked" in results:
            return "blocked"
        return "redacted" if "redacted" in results else None

    def filter_text(self, text: str, last: bool = False) -> str:
        """Return the text that every guard has cleared. With `last`, nothing stays buffered."""
        for guard_filter in self._filters:
            text = guard_filter.filter_text(text, last or self.guard_result == "blocked")
        return text
