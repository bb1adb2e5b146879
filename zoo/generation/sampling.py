"""Selects the next token: logits processors first, then the sampler."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.acceleration.capture import GraphRunner
from zoo.acceleration.graph_inputs import copy_to_device, round_up_batch_size
from zoo.errors import ZooError
from zoo.generation.generation_config import GenerationConfig, create_if_configured
from zoo.interfaces.decoding import PADDING_ID, BatchedProcessor, BatchedSampler, Processor
from zoo.kernels.cuda_target import is_cuda_fast_path_enabled
from zoo.model.addresses import derive_seed
from zoo.registry.part_config import PartConfig

# Batched selection reports a failed row by one of these ids, so that nothing else has to cross to the host.
NON_FINITE_LOGITS = -1
NO_ALLOWED_TOKEN = -2
ERROR_MESSAGES = {
    NON_FINITE_LOGITS: "the model's logits are not finite. Its weights are damaged, or overflow this dtype.",
    NO_ALLOWED_TOKEN: "the options leave no token to choose. Loosen a constraint, a ban or min_new_tokens.",
}
MIN_PADDED_HISTORY = 256


class TokenSelector:
    """The processors and the sampler of one sequence.

    Args:
        config: The request's options.
        prompt_length: The number of prompt tokens.
        max_new_tokens: The maximum number of generated tokens.
        seed_key: Determines the random numbers, together with a token's position.
        drafting: Omit the processor objects that the caller supplied, because they may hold state.
        source_ids: The encoder's input, if there is one.

    Attributes:
        batch_key: Selectors with equal keys can share one call of `select_tokens`. It is None if a processor or the
            sampler has no batched form.
    """

    def __init__(
        self,
        config: GenerationConfig,
        prompt_length: int,
        max_new_tokens: int,
        seed_key: object,
        drafting: bool = False,
        source_ids: Sequence[int] = (),
    ) -> None:
        injected_arguments = config.injected_arguments | {
            "prompt_length": prompt_length,
            "max_new_tokens": max_new_tokens,
            "source_ids": source_ids,
        }
        processors = [part for part in config.processors if isinstance(part, PartConfig) or not drafting]
        self.processors = [create_if_configured(part, injected_arguments) for part in processors]
        self.sampler = create_if_configured(config.sampler, injected_arguments)
        self._tokenizer_size = config.model.tokenizer.vocab_size
        self._prompt_length = prompt_length
        self._seed_key = seed_key

        self.batch_key: Hashable = None
        self.reads_token_ids = True
        self._has_batched_sampler = type(self.sampler).__call__ is BatchedSampler.__call__
        if self._has_batched_sampler and all(type(p).__call__ is BatchedProcessor.__call__ for p in self.processors):
            processor_keys = [(type(processor), processor.batch_key) for processor in self.processors]
            self.batch_key = (type(self.sampler), self._tokenizer_size, *processor_keys)
            self.reads_token_ids = any(processor.reads_token_ids for processor in self.processors)

    def derive_position_seed(self, sequence_length: int) -> int:
        """Return the seed for the token that follows `sequence_length` tokens."""
        return derive_seed(self._seed_key, sequence_length - self._prompt_length)

    def get_forced_tokens(self, token_ids: list[int]) -> list[int]:
        """Return the tokens that a processor forces after `token_ids`, if any."""
        for processor in self.processors:
            if isinstance(processor, Processor) and (forced_ids := processor.get_forced_tokens(token_ids)):
                return list(forced_ids)
        return []

    def apply_processors(self, logits: Tensor, token_ids: list[list[int]]) -> Tensor:
        """Return a processed copy of the CPU logits `[batch, vocab]`, or raise `ZooError` if they are not finite."""
        if not logits.amax() < torch.inf:
            raise ZooError(ERROR_MESSAGES[NON_FINITE_LOGITS])
        logits = self._ban_padding_tokens(logits.clone())
        history = _pad_histories(token_ids if self.reads_token_ids else [[] for _ in token_ids])
        for processor in self.processors:
            logits = processor(logits, history)
        return logits

    def select_token(self, logits: Tensor, token_ids: list[int]) -> int:
        """Return the token that follows `token_ids`, given its CPU logits `[vocab]`."""
        processed = self.apply_processors(logits[None], [token_ids])
        seed = self.derive_position_seed(len(token_ids))
        if self._has_batched_sampler:
            token_id = int(self.sampler.sample_batch(processed, torch.tensor([seed], device="cpu")))
        else:
            token_id = int(self.sampler(processed, torch.Generator().manual_seed(seed)))
        if not processed[0, token_id] > -torch.inf:
            raise ZooError(ERROR_MESSAGES[NO_ALLOWED_TOKEN])
        return token_id

    def select_batch(self, logits: Tensor, values: Tensor, seeds: Tensor, token_ids: Tensor) -> Tensor:
        """Return one token id or error id per row, for rows whose selectors have this one's `batch_key`."""
        is_finite = logits.amax(-1) < torch.inf
        logits = self._ban_padding_tokens(logits.clone())
        value_counts = [len(processor.row_values) for processor in self.processors]
        if self.processors:
            for processor, processor_values in zip(self.processors, values.split(value_counts, dim=1), strict=True):
                logits = processor.process_batch(logits, processor_values, token_ids)
        selected_ids = self.sampler.sample_batch(logits, seeds)
        is_allowed = logits.gather(-1, selected_ids[:, None])[:, 0] > -torch.inf
        return torch.where(is_finite, torch.where(is_allowed, selected_ids, NO_ALLOWED_TOKEN), NON_FINITE_LOGITS)

    def _ban_padding_tokens(self, logits: Tensor) -> Tensor:
        """Ban the ids of a padded vocabulary that the tokenizer does not have."""
        if logits.shape[-1] > self._tokenizer_size:
            logits[:, self._tokenizer_size :].fill_(-torch.inf)
        return logits


class SamplingRow(NamedTuple):
    """One token to select by `select_tokens`."""

    selector: TokenSelector
    token_ids: list[int]  # The preceding tokens.


class TokenTransfer:
    """Starts copying selected ids to the host, and lets later steps be queued before they arrive."""

    def __init__(self, device_ids: Tensor) -> None:
        self.device_ids = device_ids
        is_asynchronous = device_ids.is_cuda and is_cuda_fast_path_enabled()
        self._host_ids = device_ids.to("cpu", non_blocking=is_asynchronous)
        self._event = torch.cuda.current_stream(device_ids.device).record_event() if is_asynchronous else None

    def wait_for_ids(self) -> list[int]:
        """Return the ids. This is a decode step's only host synchronization."""
        if self._event is not None:
            self._event.synchronize()
        return self._host_ids.tolist()


def select_tokens(
    logits: Tensor, rows: list[SamplingRow], graphs: GraphRunner | None, last_ids: Tensor | None = None
) -> Tensor:
    """Select a token for each row of `logits` on their device, without a host synchronization.

    Args:
        logits: Float32 `[len(rows), vocab]`.
        rows: Their selectors must have a `batch_key`. Rows with equal keys are processed together.
        graphs: Replays the selection, if all rows have one key.
        last_ids: One more preceding token for each row, which has not reached the host yet.

    Returns:
        A token id for each row, or a key of `ERROR_MESSAGES`.
    """
    indices_by_key = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_key[row.selector.batch_key].append(index)
    if len(indices_by_key) == 1:
        return _select_for_key(logits, rows, graphs, last_ids)

    selected_ids = torch.empty(len(rows), dtype=torch.int64, device=logits.device)
    for indices in indices_by_key.values():
        index_tensor = copy_to_device(torch.tensor(indices, device="cpu"), logits.device)
        key_last_ids = None if last_ids is None else last_ids[index_tensor]
        key_ids = _select_for_key(logits[index_tensor], [rows[index] for index in indices], None, key_last_ids)
        selected_ids.index_copy_(0, index_tensor, key_ids)
    return selected_ids


def _select_for_key(
    logits: Tensor, rows: list[SamplingRow], graphs: GraphRunner | None, last_ids: Tensor | None
) -> Tensor:
    selector = rows[0].selector
    row_count = len(rows)
    pending_count = 0 if last_ids is None else 1
    if graphs is not None and (padding_count := round_up_batch_size(row_count) - row_count):
        rows = rows + rows[-1:] * padding_count
        logits = torch.cat([logits, logits[-1:].expand(padding_count, -1)])

    row_values = [[value for processor in row.selector.processors for value in processor.row_values] for row in rows]
    values = torch.from_numpy(np.array(row_values, dtype=np.float32))
    row_seeds = [row.selector.derive_position_seed(len(row.token_ids) + pending_count) for row in rows]
    seeds = torch.from_numpy(np.array(row_seeds, dtype=np.int64))
    if selector.reads_token_ids:
        width = max(len(row.token_ids) for row in rows) + pending_count
        if graphs is not None:
            width = max(MIN_PADDED_HISTORY, 2 ** (width - 1).bit_length())
        history = copy_to_device(_pad_histories([row.token_ids for row in rows], width), logits.device)
        if last_ids is not None:
            lengths = (history[:row_count] != PADDING_ID).sum(-1, keepdim=True)
            history[:row_count].scatter_(-1, lengths, last_ids[:, None])
    else:
        history = seeds.new_empty((len(rows), 0))

    inputs = [logits, values, seeds, history]
    if graphs is None:
        return selector.select_batch(*map(partial(copy_to_device, device=logits.device), inputs))
    return graphs.run_function(selector.batch_key, selector.select_batch, inputs)[:row_count]


def _pad_histories(histories: list[list[int]], width: int | None = None) -> Tensor:
    padded = np.full((len(histories), width or max(map(len, histories))), PADDING_ID, dtype=np.int64)
    for row, token_ids in zip(padded, histories, strict=True):
        row[: len(token_ids)] = array("q", token_ids)  # Converts a list faster than NumPy and torch do.
    return torch.from_numpy(padded)
