"""The results that generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from zoo.interfaces.tool_parser import ToolCall

FinishReason = Literal["stop", "tool_calls", "length", "context", "blocked", "redacted", "cancelled"]


@dataclass(frozen=True)
class Logprob:
    """The model's log-probabilities at one position, before any logits processor."""

    token_id: int
    """The token at this position."""
    logprob: float
    """Its natural-log probability."""
    top: dict[int, float]
    """The log-probabilities of the most probable token ids, in descending order."""

    @staticmethod
    def from_logits(token_id: int, logits: Tensor, top_count: int) -> Logprob:
        """Return the entry for `token_id` under `logits` of shape `[vocab]`, with `top_count` alternatives."""
        logprobs = logits.log_softmax(-1)
        top_values, top_ids = logprobs.topk(min(top_count, len(logprobs)))
        top = dict(zip(top_ids.tolist(), top_values.tolist(), strict=True))
        return Logprob(token_id, float(logprobs[token_id]), top)


@dataclass(frozen=True)
class Completion:
    """One generated continuation, without its prompt. `str(completion)` is its text."""

    text: str
    """The generated text, without the EOS token or the stop string. In a chat, it excludes reasoning and tool calls."""
    token_ids: list[int]
    """Every generated token, including the EOS token."""
    finish_reason: FinishReason
    """Why generation ended."""
    logprobs: list[Logprob] | None = None
    """One entry per generated token, if the option `logprobs` was set."""
    score: float | None = None
    """The score by which a search such as beam search ranked this completion."""
    prompt_logprobs: list[Logprob] | None = None
    """One entry per prompt token after the first, if the option `score_prompt` was set."""
    reasoning: str | None = None
    """The reasoning that a chat model wrote before its answer."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The tool calls that a chat model made."""

    def __str__(self) -> str:
        return self.text

    def to_message(self) -> dict[str, Any]:
        """Return this completion as an assistant message, to append to a chat's history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message
