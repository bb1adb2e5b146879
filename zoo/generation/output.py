"""Accumulates one sequence's tokens, converts them to text and decides when the sequence is finished."""

from collections.abc import Sequence
from dataclasses import dataclass

from zoo.generation.completion import Completion, FinishReason, Logprob
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.response_parser import Delta, ResponseParser
from zoo.generation.text import Detokenizer, GuardChain, GuardResult, StopStringFilter
from zoo.interfaces.constraint import Constraint
from zoo.interfaces.tool_parser import ToolParser


@dataclass(frozen=True)
class OutputSettings:
    """The settings that all outputs of one request share."""

    config: GenerationConfig
    context_ids: Sequence[int]  # the tokens that the output's text continues
    max_new_tokens: int
    length_finish_reason: FinishReason  # "length" or "context", depending on which limit set `max_new_tokens`
    constraints: Sequence[Constraint] = ()
    prompt_guard_result: GuardResult | None = None
    tool_parser: ToolParser | None = None
    allows_parallel_calls: bool = True


class SequenceOutput:
    """The output of one sequence. Text passes through the detokenizer, stop strings, guards and the tool parser.

    Its lists are append-only and `finish_reason` is set last, so another thread may read them during generation.
    """

    def __init__(self, settings: OutputSettings) -> None:
        config = settings.config
        self._settings = settings
        self._detokenizer = Detokenizer(config.model.tokenizer, settings.context_ids, config.options.skip_special)
        can_stop = self._is_valid_text if settings.constraints else None
        # The first filter also matches skipped special tokens, and the second matches the text without them.
        self._raw_stop_filter = StopStringFilter(config.stop_strings, can_stop)
        self._visible_stop_filter = StopStringFilter(config.stop_strings, can_stop)
        self._guards = GuardChain(config.guards)
        self._parser: ResponseParser | None = None
        self._markers: list[str] = []
        if settings.tool_parser is not None:
            self._parser = ResponseParser(settings.tool_parser, settings.allows_parallel_calls)
            self._markers = settings.tool_parser.list_markers()
        self._raw_chunks: list[str] = []  # the text before the tool parser

        self.token_ids: list[int] = []
        self.logprobs: list[Logprob] = []
        self.deltas: list[Delta] = []
        self.delta_token_counts: list[int] = []  # `len(token_ids)` at the time when each delta was emitted
        self.text_deltas: list[str] = []  # the content of `deltas`
        self.score: float | None = None
        self.finish_reason: FinishReason | None = None
        if settings.prompt_guard_result == "blocked":
            self.finish_reason = "blocked"
        elif settings.max_new_tokens == 0:
            self.finish_reason = settings.prompt_guard_result or settings.length_finish_reason

    def append_token(self, token_id: int, logprob: Logprob | None = None) -> None:
        """Add a generated token, and set `finish_reason` if it ends the sequence."""
        settings = self._settings
        if logprob is not None:
            self.logprobs.append(logprob)
        self.token_ids.append(token_id)
        is_at_limit = len(self.token_ids) >= settings.max_new_tokens
        if token_id not in settings.config.end_tokens:
            self._process_tokens([token_id], settings.length_finish_reason if is_at_limit else None)
        elif is_at_limit and settings.constraints and not self._is_valid_text(self._decode_output()):
            self._process_tokens([], settings.length_finish_reason)  # `last_token` has overridden the constraint
        else:
            self._process_tokens([], "stop")

    def set_finish_reason(self, finish_reason: FinishReason) -> None:
        """Finish the sequence and flush its buffered text, unless it is already finished."""
        if self.finish_reason is None:
            self._process_tokens([], finish_reason)

    def get_completion(self) -> Completion:
        """Return the result of a finished sequence."""
        assert self.finish_reason is not None
        config = self._settings.config
        token_ids = self.token_ids
        logprobs = None if config.options.logprobs is None else self.logprobs
        if self._guards.guard_result:  # the generated ids would reveal the text that the guard removed
            token_ids = config.model.tokenizer.encode_piece("".join(self._raw_chunks))
            logprobs = None
        return Completion(
            text="".join(self.text_deltas),
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            logprobs=logprobs,
            score=self.score,
            reasoning="".join(delta.reasoning for delta in self.deltas) or None,
            tool_calls=[delta.tool_call for delta in self.deltas if delta.tool_call is not None],
        )

    def _is_valid_text(self, text: str) -> bool:
        return all(constraint.accepts_text(text) for constraint in self._settings.constraints)

    def _decode_output(self) -> str:
        """Return the text of the tokens before the EOS token, with special tokens."""
        tokenizer = self._settings.config.model.tokenizer
        return Detokenizer(tokenizer, self._settings.context_ids, skip_special=False).add_tokens(
            self.token_ids[:-1], last=True
        )

    def _process_tokens(self, token_ids: list[int], finish_reason: FinishReason | None) -> None:
        text = self._apply_stop_strings(token_ids, last=finish_reason is not None)
        if self._raw_stop_filter.has_stopped or self._visible_stop_filter.has_stopped:
            finish_reason = "stop"
        text = self._guards.filter_text(text, last=finish_reason is not None)
        if self._guards.guard_result == "blocked":
            finish_reason = "blocked"
        self._raw_chunks.append(text)

        if self._parser is None:
            self._append_deltas([Delta(content=text)] if text else [])
        else:
            self._append_deltas(self._parser.parse_chunk(text, last=finish_reason is not None))
            if finish_reason is None and self._parser.is_complete:
                finish_reason = "stop"
        if finish_reason == "stop" and any(delta.tool_call for delta in self.deltas):
            finish_reason = "tool_calls"
        if finish_reason is not None:
            self.finish_reason = self._guards.guard_result or self._settings.prompt_guard_result or finish_reason

    def _apply_stop_strings(self, token_ids: list[int], last: bool) -> str:
        """Detokenize at most one token, and return the text that is known to precede any stop string."""
        text = self._detokenizer.add_tokens(token_ids, last)
        is_visible = True
        if token_ids and not text:
            text = self._settings.config.skipped_token_names.get(token_ids[0], "")
            is_visible = any(text in marker for marker in self._markers)
        text = self._raw_stop_filter.filter_text(text, last, is_visible)
        return self._visible_stop_filter.filter_text(text, last or self._raw_stop_filter.has_stopped)

    def _append_deltas(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self.delta_token_counts.append(len(self.token_ids))
            self.deltas.append(delta)
            if delta.content:
                self.text_deltas.append(delta.content)
