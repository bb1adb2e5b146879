"""Constrained decoding: logits processors that mask the tokens that a grammar rejects, computed by llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from pydantic import Field
from torch import Tensor

import zoo
from zoo_plugins.constraints.vocabulary import GrammarVocabulary

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_CACHED_MATCHERS = 512  # per sequence, so that each beam or draft continues from its parent's state
MAX_ERROR_CHARACTERS = 300


class Grammar(zoo.Constraint):
    """Allows only text that this grammar, in llguidance's Lark syntax, accepts.

    The grammar's literals can match the special tokens that `special_tokens` names. All others are banned.
    """

    order = 12
    example_options = {"grammar": "start: /[a-z]+/"}

    def __init__(
        self,
        tokenizer: zoo.Tokenizer,
        prompt_length: int,
        end_tokens: Sequence[int],
        *,
        grammar: str,
        special_tokens: tuple[str, ...] = (),
    ) -> None:
        if not tokenizer.lossless:
            raise ValueError("constrained decoding requires a lossless tokenizer, and this one normalizes its input.")
        if not end_tokens:
            raise ValueError("constrained decoding requires an end token. Set stop_tokens.")
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"a grammar may have at most {MAX_GRAMMAR_CHARACTERS:,} characters, got {len(grammar):,}.")
        self.prompt_length = prompt_length
        self.end_tokens = list(end_tokens)
        self._vocabulary = _build_vocabulary(tokenizer, tuple(end_tokens), special_tokens)
        self._initial_matcher = _compile_matcher(self._vocabulary, grammar)
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        for row_logits, output_ids in zip(logits, token_ids[:, self.prompt_length :].tolist(), strict=True):
            matcher = self._get_matcher(tuple(output_ids))
            token_mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            if matcher.is_error():
                raise zoo.ZooError(f"the constraint cannot be satisfied: {matcher.get_error().splitlines()[0]}")
            is_allowed = torch.zeros_like(row_logits, dtype=torch.bool)
            is_allowed[: len(token_mask)] = token_mask[: len(row_logits)] > 0
            is_allowed[self.end_tokens] = matcher.is_accepting()
            row_logits.masked_fill_(~is_allowed, -torch.inf)
        return logits

    def accepts_text(self, text: str) -> bool:
        """Return whether the grammar accepts all of `text`."""
        matcher = self._initial_matcher.deep_copy()
        token_ids = self._vocabulary.greedy_tokenize(text)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def get_forced_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Return the tokens of the text that the grammar requires after `token_ids`."""
        return self._get_matcher(tuple(token_ids[self.prompt_length :])).compute_ff_tokens()

    def _get_matcher(self, output_ids: tuple[int, ...]) -> LLMatcher:
        """Return the matcher's state after `output_ids`."""
        if output_ids in self._matchers:
            return self._matchers[output_ids]
        parent = self._matchers.get(output_ids[:-1])
        matcher = (parent or self._initial_matcher).deep_copy()
        matcher.consume_tokens(list(output_ids[-1:] if parent else output_ids))
        if len(self._matchers) >= MAX_CACHED_MATCHERS:
            del self._matchers[next(iter(self._matchers))]
        self._matchers[output_ids] = matcher
        return matcher


class JsonSchema(Grammar):
    """Allows only JSON that is valid under this schema."""

    example_options = {}

    def __init__(
        self, tokenizer: zoo.Tokenizer, prompt_length: int, end_tokens: Sequence[int], *, json_schema: dict[str, Any]
    ) -> None:
        # Unbounded whitespace would let a small model generate blanks until the length limit.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(json_schema, spacing)
        super().__init__(tokenizer, prompt_length, end_tokens, grammar=grammar)


class Regex(Grammar):
    """Allows only text that this regular expression matches in full."""

    example_options = {}

    def __init__(self, tokenizer: zoo.Tokenizer, prompt_length: int, end_tokens: Sequence[int], *, regex: str) -> None:
        super().__init__(tokenizer, prompt_length, end_tokens, grammar=LLMatcher.grammar_from_regex(regex))


class Choices(Grammar):
    """Allows only one of these strings."""

    example_options = {}

    def __init__(
        self,
        tokenizer: zoo.Tokenizer,
        prompt_length: int,
        end_tokens: Sequence[int],
        *,
        choices: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)],
    ) -> None:
        alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        super().__init__(tokenizer, prompt_length, end_tokens, grammar=f"start: CHOICE\nCHOICE: {alternatives}")


@lru_cache(maxsize=16)
def _compile_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(" ".join(matcher.get_error().split())[:MAX_ERROR_CHARACTERS])
    return matcher


@lru_cache(maxsize=4)
def _build_vocabulary(
    tokenizer: zoo.Tokenizer, end_tokens: tuple[int, ...], special_tokens: tuple[str, ...]
) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(GrammarVocabulary(tokenizer, end_tokens, special_tokens)))
