"""`zoo.likelihoods`: the log-probabilities of continuations."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zoo.errors import ZooError
from zoo.generation.request import validate_token_ids
from zoo.model.chunked_loss import iterate_logit_chunks
from zoo.pretrained.model import Model

type TokenPair = tuple[Sequence[int], Sequence[int]]

MAX_BATCH_TOKENS = 1024  # in one forward pass, unless a single pair has more
SORT_WINDOW = 64  # pairs that are sorted by length together, to reduce padding


class Likelihood(NamedTuple):
    """How likely a continuation is."""

    logprob: float
    """The sum of its tokens' log-probabilities."""
    greedy: bool
    """Whether greedy decoding would produce it."""


def likelihoods(model: Model, pairs: Iterable[TokenPair]) -> Iterator[Likelihood]:
    """Yield the likelihood of each (context, continuation) pair of token ids, in order.

    In an encoder-decoder model, the encoder takes the context.

    Raises:
        ZooError: If a context or a continuation is empty, or has an id outside the vocabulary.
    """
    for window in batched(pairs, SORT_WINDOW, strict=False):
        lengths = [len(context) + len(continuation) for context, continuation in window]
        pending_indices = sorted(range(len(window)), key=lengths.__getitem__, reverse=True)
        results: dict[int, Likelihood] = {}
        while pending_indices:
            batch_size = max(MAX_BATCH_TOKENS // max(lengths[pending_indices[0]], 1), 1)
            batch_indices = pending_indices[:batch_size]
            del pending_indices[:batch_size]
            batch_results = _score_batch(model, [window[index] for index in batch_indices])
            results.update(zip(batch_indices, batch_results, strict=True))
        yield from (results[index] for index in range(len(window)))


def _score_batch(model: Model, pairs: Sequence[TokenPair]) -> list[Likelihood]:
    vocab_size = model.variant["vocab_size"]
    contexts = [validate_token_ids(context, vocab_size) for context, _ in pairs]
    continuations = [validate_token_ids(continuation, vocab_size) for _, continuation in pairs]
    if not all(contexts) or not all(continuations):
        raise ZooError("a context and its continuation must each have at least one token.")

    def pad_rows(rows: Iterable[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(model.device)

    encoder_inputs: dict[str, Any] = {}
    if model.encoder is not None:
        source_mask = pad_rows([True] * len(context) for context in contexts)
        encoder_inputs = {"source": pad_rows(contexts), "source_mask": source_mask}
        contexts = [[model.tokenizer.start_id or 0]] * len(pairs)
    input_rows = [context + continuation[:-1] for context, continuation in zip(contexts, continuations, strict=True)]
    targets = pad_rows([[token_id for continuation in continuations for token_id in continuation]]).T  # [tokens, 1]

    logprob_chunks = []
    greedy_chunks = []
    with model.evaluation_mode():
        hidden = model.compute_hidden_states(pad_rows(input_rows), **encoder_inputs)
        scored_hidden = [hidden[index, len(contexts[index]) - 1 : len(row)] for index, row in enumerate(input_rows)]
        for logits, rows in iterate_logit_chunks(model, torch.cat(scored_hidden)):
            logits.sub_(logits.amax(-1, keepdim=True))
            target_logits = logits.gather(-1, targets[rows])[:, 0]
            greedy_chunks.append(target_logits == 0)
            logprob_chunks.append(target_logits - logits.exp_().sum(-1).log())
    lengths = [len(continuation) for continuation in continuations]
    logprobs_by_pair = torch.cat(logprob_chunks).cpu().double().split(lengths)
    greedy_by_pair = torch.cat(greedy_chunks).cpu().split(lengths)
    return [
        Likelihood(logprobs.sum().item(), bool(is_greedy.all()))
        for logprobs, is_greedy in zip(logprobs_by_pair, greedy_by_pair, strict=True)
    ]
