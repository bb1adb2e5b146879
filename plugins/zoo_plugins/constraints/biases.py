"""Logits processors that bias or ban tokens. `logits` are [batch, vocab], and `token_ids` are [batch, time]."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import zoo
from zoo.plugin_api import BatchedProcessor

MAX_EXACT_FLOAT32 = 2**24

Bias = Annotated[float, Field(le=1e6)]
TokenCount = Annotated[int, Field(ge=0)]


class LogitBias(BatchedProcessor):
    """Adds a bias to the logits of some tokens, given as {id: bias}. A bias of -inf bans a token."""

    order = 10

    def __init__(self, vocab_size: int, *, logit_bias: dict[int, Bias]) -> None:
        self.row_values = (*validate_token_ids(logit_bias, vocab_size), *logit_bias.values())
        self.batch_key = len(logit_bias)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        biased_ids, biases = values.tensor_split(2, dim=-1)
        return logits.scatter_add_(-1, biased_ids.long(), biases)


class SequenceBias(zoo.Processor):
    """Adds a bias to the token that would complete a sequence, given as a list of [ids, bias]."""

    order = 10
    example_options = {"sequence_bias": [[[1, 2], -1.0]]}

    def __init__(
        self, vocab_size: int, *, sequence_bias: list[tuple[Annotated[list[int], Field(min_length=1)], Bias]]
    ) -> None:
        self.entries = []
        for sequence, bias in sequence_bias:
            *prefix, last_id = validate_token_ids(sequence, vocab_size)
            self.entries.append((prefix, last_id, bias))

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        for row_logits, row_ids in zip(logits, token_ids.tolist(), strict=True):
            for prefix, last_id, bias in self.entries:
                if not prefix or row_ids[-len(prefix) :] == prefix:
                    row_logits[last_id] += bias
        return logits


class BeginSuppressTokens(zoo.Processor):
    """Bans these token ids as the output's first token."""

    order = 10

    def __init__(self, vocab_size: int, prompt_length: int, *, begin_suppress_tokens: list[int]) -> None:
        self.token_ids = validate_token_ids(begin_suppress_tokens, vocab_size)
        self.prompt_length = prompt_length

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        if token_ids.shape[1] == self.prompt_length:
            logits[:, self.token_ids] = -torch.inf
        return logits


class MinTotalTokens(BatchedProcessor):
    """Bans EOS and stop tokens until the prompt and the output together have this many tokens."""

    order = 11
    reads_token_ids = True

    def __init__(self, end_tokens: Sequence[int], *, min_total_tokens: TokenCount) -> None:
        self.row_values = (min(min_total_tokens, MAX_EXACT_FLOAT32), *end_tokens)
        self.batch_key = len(end_tokens)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        is_too_short = (token_ids >= 0).sum(-1, keepdim=True) < values[:, :1]  # padding is -1
        end_ids = values[:, 1:].long()
        return logits.scatter_(-1, end_ids, logits.gather(-1, end_ids).masked_fill(is_too_short, -torch.inf))


class MinNewTokens(MinTotalTokens):
    """Bans EOS and stop tokens until the output has this many tokens."""

    def __init__(self, prompt_length: int, end_tokens: Sequence[int], *, min_new_tokens: TokenCount) -> None:
        super().__init__(end_tokens, min_total_tokens=prompt_length + min_new_tokens)


def validate_token_ids(token_ids: Iterable[int], vocab_size: int) -> list[int]:
    """Return `token_ids` as a list, or raise `ValueError` if one is outside the vocabulary."""
    validated_ids = list(token_ids)
    for token_id in validated_ids:
        if not 0 <= token_id < vocab_size:
            raise ValueError(f"id {token_id} is out of range for vocab_size={vocab_size}.")
    return validated_ids
