"""Processors that penalize tokens by the text so far.

`logits` are [batch, vocab], and `token_ids` [batch, time], padded on the right with -1.
"""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import zoo
from zoo.plugin_api import BatchedProcessor
from zoo_plugins.options import Positive

Penalty = Annotated[float, Field(ge=-100, le=100)]


class RepetitionPenalty(BatchedProcessor):
    """Above 1, it makes every token of the prompt and the output less likely to occur again."""

    order = 20
    reads_token_ids = True

    def __init__(self, *, repetition_penalty: Positive) -> None:
        self.row_values = (repetition_penalty,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        return scale_token_logits(logits, token_ids.where(token_ids >= 0, token_ids[:, :1]), values)


class EncoderRepetitionPenalty(zoo.Processor):
    """Above 1, it makes the tokens of the encoder's input more likely, or the prompt's in a decoder-only model."""

    order = 19

    def __init__(
        self, prompt_length: int = 0, source_ids: Sequence[int] = (), *, encoder_repetition_penalty: Positive
    ) -> None:
        self.prompt_length = prompt_length
        self.source_ids = torch.tensor([source_ids]) if source_ids else None
        self.penalty = 1 / encoder_repetition_penalty

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        input_ids = token_ids[:, : self.prompt_length] if self.source_ids is None else self.source_ids
        return scale_token_logits(logits, input_ids.expand(len(logits), -1), self.penalty)


class PresencePenalty(BatchedProcessor):
    """Subtracts this from the logit of each token that is already in the output."""

    order = 21
    reads_token_ids = True

    def __init__(self, prompt_length: int = 0, *, presence_penalty: Penalty) -> None:
        self.row_values = (prompt_length, presence_penalty)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        prompt_lengths, penalties = values.split(1, dim=1)
        return logits.sub_(count_output_tokens(logits, token_ids, prompt_lengths).clamp_(max=1).mul_(penalties))


class FrequencyPenalty(BatchedProcessor):
    """Subtracts this from a token's logit for each time that it is already in the output."""

    order = 22
    reads_token_ids = True

    def __init__(self, prompt_length: int = 0, *, frequency_penalty: Penalty) -> None:
        self.row_values = (prompt_length, frequency_penalty)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        prompt_lengths, penalties = values.split(1, dim=1)
        return logits.sub_(count_output_tokens(logits, token_ids, prompt_lengths).mul_(penalties))


class NoRepeatNgram(BatchedProcessor):
    """Bans a token that would repeat an n-gram of this size from the prompt or the output. 0 bans none."""

    order = 23
    reads_token_ids = True

    def __init__(self, *, no_repeat_ngram: Annotated[int, Field(ge=0)]) -> None:
        self.ngram_size = self.batch_key = no_repeat_ngram

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        if not 0 < self.ngram_size <= token_ids.shape[1]:
            return logits
        lengths = (token_ids >= 0).sum(-1, keepdim=True)
        suffix_columns = lengths + torch.arange(1 - self.ngram_size, 0, device=logits.device)
        suffixes = token_ids.gather(-1, suffix_columns.clamp(min=0))  # [batch, ngram_size - 1]
        ngrams = token_ids.unfold(1, self.ngram_size, 1)  # [batch, ngrams, ngram_size]
        last_ids = ngrams[:, :, -1]
        is_repeat = (ngrams[:, :, :-1] == suffixes[:, None]).all(-1) & (last_ids >= 0)
        bans = torch.zeros_like(last_ids, dtype=logits.dtype).masked_fill_(is_repeat, -torch.inf)
        return logits.scatter_add_(-1, last_ids.clamp(min=0), bans)


class ExponentialDecayLengthPenalty(zoo.Processor):
    """Given as [start, factor]: after `start` new tokens, end tokens gain |logit| × (factor ** extra tokens - 1)."""

    order = 37
    example_options = {"exponential_decay_length_penalty": [4, 1.1]}

    def __init__(
        self,
        prompt_length: int = 0,
        end_tokens: Sequence[int] = (),
        *,
        exponential_decay_length_penalty: tuple[Annotated[int, Field(ge=0)], Positive],
    ) -> None:
        start, self.factor = exponential_decay_length_penalty
        self.start_length = prompt_length + start
        self.end_tokens = list(end_tokens)

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        extra_token_count = token_ids.shape[1] - self.start_length
        if extra_token_count > 0:
            end_logits = logits[:, self.end_tokens]
            growth = torch.tensor(self.factor, dtype=torch.float64).pow(extra_token_count).clamp(max=1e30) - 1
            logits[:, self.end_tokens] += torch.where(end_logits.isfinite(), end_logits.abs() * growth, 0)
        return logits


def scale_token_logits(logits: Tensor, token_ids: Tensor, penalty: Tensor | float) -> Tensor:
    """Divide the positive logits of `token_ids` by `penalty`, and multiply the negative ones."""
    selected = logits.gather(-1, token_ids)
    return logits.scatter_(-1, token_ids, torch.where(selected < 0, selected * penalty, selected / penalty))


def count_output_tokens(logits: Tensor, token_ids: Tensor, prompt_lengths: Tensor) -> Tensor:
    """Return how often each token occurs after the prompt, in the shape of `logits`."""
    is_output = (torch.arange(token_ids.shape[1], device=logits.device) >= prompt_lengths) & (token_ids >= 0)
    return torch.zeros_like(logits).scatter_add_(-1, token_ids.clamp(min=0), is_output.to(logits.dtype))
