"""Greedy decoding, random sampling and beam search."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import zoo
from zoo.plugin_api import BatchedSampler, sample_gumbel, select_argmax


class Greedy(BatchedSampler):
    """Takes the likeliest token."""

    @classmethod
    def sample_batch(cls, logits: Tensor, seeds: Tensor) -> Tensor:
        return select_argmax(logits)


class Sample(BatchedSampler):
    """Draws a token with the probability that the softmax gives it."""

    @classmethod
    def sample_batch(cls, logits: Tensor, seeds: Tensor) -> Tensor:
        return sample_gumbel(logits, seeds)


class Beam(zoo.Search):
    """Beam search: keeps the `beams` likeliest continuations at each step.

    Finished ones rank by log-probability / length ** `length_penalty`, so a higher penalty favours longer text. The
    search stops when no open beam ranks higher at its current length. With `early_stopping`, it stops as soon as
    `beams` continuations have finished, and with "never", only when no open beam could rank higher at any length.
    """

    def __init__(
        self,
        max_new_tokens: int,
        end_tokens: list[int],
        n: int = 1,
        *,
        beams: Annotated[int, Field(ge=1, le=256)],
        length_penalty: Annotated[float, Field(ge=-20, le=20)] = 1.0,
        early_stopping: bool | Literal["never"] = False,
    ) -> None:
        if n > beams:
            raise ValueError(f"n must not exceed beams, got n={n} and beams={beams}.")
        self.width = beams
        self.length_penalty = length_penalty
        self.early_stopping = early_stopping
        self.max_new_tokens = max_new_tokens
        self.candidate_count = beams * max(2, 1 + len(end_tokens))  # Leaves `beams` open even if the best all end.
        self.beam_logprobs = torch.zeros(1)
        self.finished: list[zoo.Hypothesis] = []

    @classmethod
    def wanted(cls, options: dict[str, Any]) -> bool:
        return options["beams"] > 1

    def extend(
        self, logprobs: Tensor, branches: list[list[int]], ends: Callable[[list[int]], bool]
    ) -> list[tuple[int, int]]:
        length = len(branches[0]) + 1
        totals = (self.beam_logprobs[:, None] + logprobs).flatten()
        best_totals, best_indices = totals.topk(min(self.candidate_count, len(totals)))

        next_branches: list[tuple[int, int]] = []
        next_logprobs = []
        for rank, (total, index) in enumerate(zip(best_totals.tolist(), best_indices.tolist(), strict=True)):
            if total == -torch.inf or len(next_branches) == self.width:
                break
            parent_index, token_id = divmod(index, logprobs.shape[1])
            token_ids = [*branches[parent_index], token_id]
            if not ends(token_ids):
                next_branches.append((parent_index, token_id))
                next_logprobs.append(total)
            elif rank < self.width:
                self.finished.append(zoo.Hypothesis(token_ids, total / length**self.length_penalty))

        self.finished = sorted(self.finished, key=lambda hypothesis: -hypothesis.score)[: self.width]
        self.beam_logprobs = torch.tensor(next_logprobs)
        return next_branches if next_branches and self._can_improve(next_logprobs[0], length) else []

    def best(self) -> list[zoo.Hypothesis]:
        return self.finished

    def _can_improve(self, best_open_logprob: float, length: int) -> bool:
        if len(self.finished) < self.width:
            return True
        if self.early_stopping is True:
            return False
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = self.max_new_tokens
        return best_open_logprob / length**self.length_penalty > self.finished[-1].score
