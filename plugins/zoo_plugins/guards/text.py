"""Guards that match phrases and patterns. They find literal text only, never a paraphrase."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import regex

import zoo
from zoo.plugin_api import iterate_list_items

Action = Literal["block", "redact"]

LETTER = r"[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"  # of scripts that put spaces between words
WORD_BOUNDARY = rf"(?:(?<!{LETTER})|(?!{LETTER}))"  # anywhere but between two letters
PHRASE_COLUMNS = ("phrase", "phrases", "text", "word", "words", "term", "terms")
LIST_PUNCTUATION = " \t,;\"'“”‘’"  # around a phrase that was copied from a list
PERSONAL_DATA_PATTERNS = {
    "email": r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    "iban": r"\b[a-z]{2}\d\d(?: ?[a-z\d]{4}(?<=\d.{0,3})){2,7}(?: ?\d{1,3})?\b",
    "card": r"(?<!\d)\d(?:[ -]?\d){12,18}(?!\d)",
    "ssn": r"(?<!\d)\d{3}-\d\d-\d{4}(?!\d)",
    "phone": r"\+\d(?:[ .()-]{0,2}\d){7,14}(?!\d)|(?<!\d)(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?!\d)",
    "ip": r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\d)",
}


class Patterns(zoo.Guard):
    """Finds a regular expression in the text after `fold_text`."""

    def __init__(self, pattern: str, action: Action, replacement: str) -> None:
        self.action = action
        self.replacement = replacement
        self.pattern = regex.compile(pattern, regex.V1)
        # This can never match in full, so a partial match is the first attempt that reaches the end of the text.
        self.incomplete_pattern = regex.compile(rf"(?:{pattern})\Z.", regex.V1)

    def find(self, text: str) -> list[tuple[int, int]]:
        folded_text, offsets = fold_text(text)
        spans = (match.span() for match in self.pattern.finditer(folded_text))
        return [(offsets[start], max(offsets[end - 1] + 1, offsets[end])) for start, end in spans]

    def settled(self, text: str) -> int:
        folded_text, offsets = fold_text(text)
        incomplete_match = self.incomplete_pattern.search(folded_text, partial=True)
        safe_length = incomplete_match.start() if incomplete_match else len(folded_text)
        last_space_index = folded_text.rfind(" ", 0, safe_length)  # splitting after a space divides no word
        return offsets[last_space_index + 1] if last_space_index >= 0 else 0


class Phrases(Patterns):
    """Finds whole words and phrases, in any letter case and spacing.

    They come from `phrases`, and from a `file` that has one on each line, a JSON array, or a table with the column
    `phrase`. The file's `encoding` is UTF-8 by default.
    """

    example_options = {"phrases": ["secret password"]}

    def __init__(
        self,
        *,
        phrases: tuple[str, ...] = (),
        file: Path | None = None,
        encoding: str | None = None,
        action: Action = "block",
        replacement: str = "[redacted]",
    ) -> None:
        all_phrases = [*phrases, *(_read_phrases(file, encoding) if file else ())]
        word_lists = [words for phrase in all_phrases if (words := fold_text(phrase)[0].split())]
        if not word_lists:
            raise ValueError("there are no phrases. Set `phrases`, or a `file` that is not empty.")
        longest_first = sorted(word_lists, key=len, reverse=True)
        alternatives = "|".join(" +".join(map(regex.escape, words)) for words in longest_first)
        super().__init__(rf"{WORD_BOUNDARY}(?:{alternatives}){WORD_BOUNDARY}", action, replacement)


class PersonalData(Patterns):
    """Finds e-mail addresses, phone, card and account numbers, US social security numbers and IPv4 addresses."""

    def __init__(
        self,
        *,
        kinds: tuple[Literal["email", "iban", "card", "ssn", "phone", "ip"], ...] = (),
        action: Action = "redact",
        replacement: str = "[redacted]",
    ) -> None:
        patterns = [PERSONAL_DATA_PATTERNS[kind] for kind in kinds or PERSONAL_DATA_PATTERNS]
        super().__init__("|".join(patterns), action, replacement)


def fold_text(text: str) -> tuple[str, list[int]]:
    """Return `text` without case, accents and invisible marks, and each character's offset in `text`, and its end."""
    folded_characters = []
    offsets = []
    for offset, character in enumerate(text):
        for folded_character in unicodedata.normalize("NFKD", character).casefold():
            if unicodedata.category(folded_character) not in ("Mn", "Cf"):
                folded_characters.append(" " if folded_character.isspace() else folded_character.replace("’", "'"))
                offsets.append(offset)
    return "".join(folded_characters), [*offsets, len(text)]


def _read_phrases(path: Path, encoding: str | None) -> Iterator[str]:
    for location, value in iterate_list_items(path, PHRASE_COLUMNS, encoding=encoding, require_header=False):
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, str | int):
                raise ValueError(f"{location}: a phrase must be text, got {item!r:.60}.")
            if regex.search(r"""^\s*\[\s*(['"].*)?$|['"]\s*,\s*['"]""", str(item)):
                raise ValueError(f"{location}: {item!r:.60} looks like a list. Use JSON, or one phrase on each line.")
            yield str(item).strip(LIST_PUNCTUATION)
