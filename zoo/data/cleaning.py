"""Optional text cleaning, with a count of what it removed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

REMOVED_PATTERNS = {
    "control and invisible characters": r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u00ad\u200b\u2060\ufeff\ufffd]+",
    "characters of extra whitespace": r"[^\S\n]+(?=\n)|(?<=\S )[^\S\n]+|(?<=\n\n)\n+",  # indentation is kept
}


class Cleaner:
    """Normalizes text, and detects duplicate documents."""

    def __init__(self, special_tokens: Iterable[str]) -> None:
        special_token_pattern = "|".join(map(re.escape, special_tokens)) or "(?!)"
        self.patterns = REMOVED_PATTERNS | {"characters of special tokens": special_token_pattern}
        self.removed_counts = Counter[str]()
        self._seen_digests: set[bytes] = set()

    def clean_text(self, text: str) -> str:
        """Return `text` in Unicode's NFC form, without control characters, extra whitespace and special tokens."""
        text = unicodedata.normalize("NFC", text)
        for description, pattern in self.patterns.items():
            cleaned_text = re.sub(pattern, "", text)
            self.removed_counts[description] += len(text) - len(cleaned_text)
            text = cleaned_text
        return text

    def is_duplicate(self, digest: bytes) -> bool:
        """Return whether an earlier call had the same `digest`."""
        is_duplicate = digest in self._seen_digests
        self._seen_digests.add(digest)
        self.removed_counts["duplicate documents"] += is_duplicate
        return is_duplicate

    def format_report(self) -> str:
        """Return the counts of everything removed so far."""
        counts = [f"{count:,} {description}" for description, count in self.removed_counts.items() if count]
        return ", ".join(counts) or "nothing"
