"""Builds a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Sequence
from typing import Any

from zoo.errors import ZooError

MAX_GRAMMAR_CHARACTERS = 2**20
# Unbounded whitespace would let a small model generate blanks until the length limit.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class LarkGrammar:
    """Collects rules. Each method returns an expression, and expressions joined by spaces form a sequence."""

    ANY_TEXT = "/(?s:.*)/"
    """Matches any text."""

    WHITESPACE = r"/[ \n]{1,4}/?"
    """Matches up to four spaces and newlines."""

    def __init__(self) -> None:
        self._definitions: list[str] = []
        self._rule_count = 0
        self._character_count = 0

    @staticmethod
    def quote_literal(text: str) -> str:
        """Return an expression that matches exactly `text`."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def reserve_name(self) -> str:
        """Return an unused rule name, so that a recursive rule can refer to itself before it is added."""
        self._rule_count += 1
        return f"rule_{self._rule_count}"

    def add_rule(self, *alternatives: str, name: str | None = None) -> str:
        """Add a rule that matches any of `alternatives`, and return its name."""
        name = name or self.reserve_name()
        self._add_definition(f"{name}: {' | '.join(alternatives)}")
        return name

    def add_json(self, schema: dict[str, Any]) -> str:
        """Add a rule for JSON that is valid under `schema`, and return its name."""
        return self.add_rule(f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}")

    def add_text_until(self, marker: str, min_length: int = 0, max_length: int | None = None) -> str:
        """Add a rule for any text up to and including the first `marker`, and return its name."""
        name = self.reserve_name()
        repetition = f"{{{min_length},{'' if max_length is None else max_length}}}"
        self._add_definition(f"{name}[lazy]: /(?s:.{repetition})/ {self.quote_literal(marker)}")
        return name

    def add_members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Add a rule for `members` in order, with `separator` between them, and return its name.

        Each member is an expression and whether it is required.
        """
        separator = self.quote_literal(separator)
        without_predecessor = with_predecessor = '""'  # the remaining members, by whether a member came before
        for expression, is_required in reversed(members):
            first_alternatives = [f"{expression} {with_predecessor}"]
            later_alternatives = [f"{separator} {expression} {with_predecessor}"]
            if not is_required:
                first_alternatives.append(without_predecessor)
                later_alternatives.append(with_predecessor)
            without_predecessor = self.add_rule(*first_alternatives)
            with_predecessor = self.add_rule(*later_alternatives)
        return without_predecessor

    def render_source(self, start: str) -> str:
        """Return the source of a grammar that matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._definitions])

    def _add_definition(self, definition: str) -> None:
        self._character_count += len(definition)
        if self._character_count > MAX_GRAMMAR_CHARACTERS:
            raise ZooError(f"tools: their grammar exceeds the limit of {MAX_GRAMMAR_CHARACTERS:,} characters.")
        self._definitions.append(definition)
