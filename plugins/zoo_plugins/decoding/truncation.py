"""Processors that shape the distribution of random sampling. `logits` are [batch, vocab], and `values` [batch, 1]."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from zoo.plugin_api import BatchedProcessor, apply_top_p, select_argmax
from zoo_plugins.options import Fraction


class Temperature(BatchedProcessor):
    """Divides the logits. Below 1 it favours likely tokens, above 1 it flattens the distribution, and 0 is greedy."""

    order = 40
    samples = True

    def __init__(self, *, temperature: Annotated[float, Field(ge=0, le=1e6)]) -> None:
        self.row_values = (temperature,)
        self.is_greedy = self.batch_key = temperature < 1e-30

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        max_logits = logits.amax(-1, keepdim=True)
        if self.is_greedy:
            best_ids = select_argmax(logits)[:, None]
            return logits.fill_(-torch.inf).scatter_(-1, best_ids, max_logits)
        return logits.sub_(max_logits).div_(values)  # At most 0, so a tiny temperature cannot overflow to infinity.


class TopK(BatchedProcessor):
    """Keeps the k likeliest tokens."""

    order = 50
    samples = True

    def __init__(self, *, top_k: Annotated[int, Field(ge=1)]) -> None:
        self.row_values = (min(top_k, 2**24),)
        self.max_k = self.batch_key = max(64, 2 ** (top_k - 1).bit_length())

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        best_logits = logits.topk(min(self.max_k, logits.shape[-1])).values
        cutoffs = best_logits.gather(-1, values.long().clamp(max=logits.shape[-1]) - 1)
        return logits.masked_fill_(logits < cutoffs, -torch.inf)


class TopP(BatchedProcessor):
    """Nucleus sampling: keeps the fewest likeliest tokens whose probabilities reach p."""

    order = 51
    samples = True

    def __init__(self, *, top_p: Fraction) -> None:
        self.row_values = (top_p,)
        self.keeps_all = self.batch_key = top_p == 1

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        return logits if self.keeps_all else apply_top_p(logits, values[:, 0])


class MinP(BatchedProcessor):
    """Keeps the tokens that are at least p times as likely as the likeliest."""

    order = 52
    samples = True

    def __init__(self, *, min_p: Fraction) -> None:
        self.row_values = (min_p,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        return logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + values.log(), -torch.inf)


class TypicalP(BatchedProcessor):
    """Keeps the tokens whose surprisal is nearest to the entropy, until their probabilities reach p."""

    order = 53
    samples = True

    def __init__(self, *, typical_p: Fraction) -> None:
        self.row_values = (typical_p if typical_p < 1 else torch.inf,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        ranked_ids = (logprobs + compute_entropy(logprobs)).abs().argsort()
        preceding_mass = logprobs.exp().gather(-1, ranked_ids).cumsum(-1).roll(1, -1)
        preceding_mass[:, 0].fill_(-1)  # The most typical token is always kept.
        is_banned = preceding_mass >= values
        return logits.masked_fill_(is_banned.scatter(-1, ranked_ids, is_banned), -torch.inf)


class EpsilonCutoff(BatchedProcessor):
    """Keeps the tokens whose probability is at least epsilon, and always the likeliest."""

    order = 54
    samples = True

    def __init__(self, *, epsilon_cutoff: Fraction) -> None:
        self.row_values = (epsilon_cutoff,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        return ban_below_probability(logits, values)


class EtaCutoff(BatchedProcessor):
    """Keeps the tokens whose probability is at least min(eta, √eta · exp(-entropy)), and always the likeliest."""

    order = 55
    samples = True

    def __init__(self, *, eta_cutoff: Fraction) -> None:
        self.row_values = (eta_cutoff,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        entropy = compute_entropy(logits.log_softmax(-1))
        return ban_below_probability(logits, values.minimum(values.sqrt() * (-entropy).exp()))


class TopH(BatchedProcessor):
    """Of the 100 likeliest tokens, keeps the first ones that together contribute this fraction of their entropy."""

    order = 49
    samples = True
    candidate_count: ClassVar[int] = 100

    def __init__(self, *, top_h: Fraction) -> None:
        self.row_values = (top_h,)

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        best_logits, best_ids = logits.topk(min(self.candidate_count, logits.shape[-1]))
        cumulative_entropy = torch.special.entr(best_logits.softmax(-1)).cumsum(-1)
        is_banned = cumulative_entropy > values * cumulative_entropy[:, -1:]
        is_banned[:, 0].fill_(False)
        return logits.fill_(-torch.inf).scatter_(-1, best_ids, best_logits.masked_fill(is_banned, -torch.inf))


def compute_entropy(logprobs: Tensor) -> Tensor:  # [batch, vocab] -> [batch, 1]
    return -(logprobs * logprobs.exp()).nansum(-1, keepdim=True)


def ban_below_probability(logits: Tensor, cutoffs: Tensor) -> Tensor:
    probabilities = logits.softmax(-1)
    return logits.masked_fill_(probabilities < cutoffs.minimum(probabilities.amax(-1, keepdim=True)), -torch.inf)
