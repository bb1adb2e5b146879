"""The decoding loop."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Unpack

import torch
from torch import Tensor

from zoo.acceleration.graph_inputs import copy_to_device
from zoo.acceleration.model_snapshot import are_samples_equal
from zoo.config.generation_keywords import GenerationOptions
from zoo.errors import ZooError, add_error_context
from zoo.generation.completion import Completion
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.model_runner import ModelRunner
from zoo.generation.request import Prompt, Request
from zoo.generation.sampling import SamplingRow, TokenTransfer, select_tokens
from zoo.generation.scheduler import Scheduler
from zoo.generation.sequence_groups import BeamSearchGroup, PromptLogprobsSequence, SampledSequence, SequenceGroup
from zoo.generation.sequence_input import SequenceInput
from zoo.model.transformer import Transformer

MAX_BATCH_SIZE = 1024
MAX_QUEUED_BATCHES = 8  # How far later prompts may run ahead of one that is slow to finish.


@dataclass
class StepResult:
    """A forward pass and its token selection, which the device may still be computing."""

    logits: dict[SequenceGroup, Tensor]
    row_counts: list[int]  # How many of the selected tokens belong to each group.
    tokens: TokenTransfer | None


class Engine:
    """Generates for many requests at once, with continuous batching and prefix caching. It belongs to one thread.

    Args:
        model: The model. It may change between steps, and may serve several engines.
        batch_size: The maximum number of sequences that run at once.
        frozen_model: Promises that the model and the Python state that it reads stay the same between calls. The
            engine then reuses prefixes without a checksum of the weights, and computes ahead of the emitted tokens.
        prefix_caching: Whether to reuse a prefix that was computed before the current call of `step` or `finish`.
        max_length: The most tokens that the KV cache reserves for a sequence. The default is the context length.

    Raises:
        ZooError: If `batch_size` is not from 1 to 1024.
    """

    def __init__(
        self,
        model: Transformer,
        batch_size: int = 16,
        *,
        frozen_model: bool = False,
        prefix_caching: bool = True,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(batch_size, int) or not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise ZooError(f"batch_size: must be from 1 to {MAX_BATCH_SIZE}, got {batch_size}.")
        self.model = model
        self.batch_size = batch_size
        self.runner = ModelRunner(model, max_length)
        self.scheduler = Scheduler(self.runner, batch_size)
        self._frozen_model = frozen_model
        self._prefix_caching = prefix_caching
        self._weight_checksum: int | None = None
        self._has_unchecked_prefixes = True  # Whether the caller's code has run since the last checksum.
        self._model_may_have_changed = True
        self._queued_step: StepResult | None = None
        self._model_version: Hashable = None
        self._weight_samples: list[Tensor] = []  # As they were when the pending tokens were verified.

    @property
    def active_slot_count(self) -> int:
        """The number of KV cache slots that running sequences hold."""
        return self.runner.slot_manager.active_slot_count

    def create_config(self, **options: Unpack[GenerationOptions]) -> GenerationConfig:
        """Validate the keywords of `generate` once, for any number of prompts."""
        return GenerationConfig(self.model, options)

    def submit(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Request:
        """Validate a request and add it to the queue. It advances with each `step`, until it is `done`."""
        return self.add_request(Request(self.create_config(**options), prompt))

    def add_request(self, request: Request) -> Request:
        """Add a validated request to the queue, and return it."""
        self.runner.compiles |= request.config.options.compile
        groups: list[SequenceGroup] = []
        if not request.prompt_is_scored:
            groups.append(PromptLogprobsSequence(request, self.runner))
        if request.config.is_search:
            groups.append(BeamSearchGroup(request, self.runner))
        else:
            groups += [SampledSequence(request, self.runner, index) for index in range(len(request.outputs))]
        self.scheduler.waiting.extend(groups)
        return request

    def cancel(self, request: Request) -> None:
        """Abort `request`, unless it has finished, and free its slots."""
        for output in request.outputs:
            output.set_finish_reason("cancelled")
        request.prompt_is_scored = True
        self.scheduler.release_finished()

    def step(self) -> set[Request]:
        """Admit the requests that fit, and advance all running ones by one forward pass. Return those requests."""
        self._note_caller_code()
        return self._run_step(runs_ahead=self._frozen_model)

    def finish(self, request: Request) -> list[Completion]:
        """Run steps until `request` is done. Return its completions, or raise its error."""
        self._note_caller_code()
        try:
            while not request.done:
                self._run_step(runs_ahead=True)
        finally:
            self.cancel(request)
        return request.get_completions()

    def complete_prompts(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationOptions]
    ) -> Iterator[list[Completion]]:
        """Yield each prompt's completions, in order. Prompts are read as needed, so memory stays bounded."""
        if isinstance(prompts, str):
            raise ZooError("prompts must be a list of texts, not one text.")
        return self.complete_with_config(prompts, self.create_config(**options))

    def complete_with_config(self, prompts: Iterable[Prompt], config: GenerationConfig) -> Iterator[list[Completion]]:
        """Do what `complete_prompts` does, with options that are already validated."""
        numbered_prompts = enumerate(prompts, 1)
        requests = deque[Request]()
        try:
            while True:
                for number, prompt in islice(numbered_prompts, MAX_QUEUED_BATCHES * self.batch_size - len(requests)):
                    with add_error_context(f"prompt {number}") if number > 1 else nullcontext():
                        requests.append(self.add_request(Request(config, prompt)))
                if not requests:
                    return
                completions = self.finish(requests[0])
                requests.popleft()
                yield completions
        finally:
            for request in requests:
                self.cancel(request)

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """Return an iterator over the text of one completion, which steps this engine as it is read."""
        return self.stream_with_config(prompt, self.create_config(**options))

    def stream_with_config(self, prompt: Prompt, config: GenerationConfig) -> Stream:
        """Do what `stream` does, with options that are already validated."""
        return Stream(self, Request(config, prompt))

    def _note_caller_code(self) -> None:
        if not self._frozen_model:
            self._has_unchecked_prefixes = True
            self._model_may_have_changed = True

    def _run_step(self, runs_ahead: bool) -> set[Request]:
        """Run one step. With `runs_ahead`, the caller's code cannot change the model before the next one."""
        scheduler = self.scheduler
        with self.runner.validate_model(self._model_may_have_changed or scheduler.can_admit):
            self._discard_stale_tokens()
            if scheduler.can_admit:
                self._validate_prefix_cache()
                scheduler.schedule_requests()
            requests = {group.request for group in scheduler.running}
            runs_caller_code = any(group.runs_caller_code for group in scheduler.running)
            self._model_may_have_changed = runs_caller_code or self.runner.runs_python_modules
            result = self._queued_step or self._launch_step(runs_ahead)
            self._queued_step = None
            if result is not None:
                self._queued_step = self._launch_next_step(result) if self._frozen_model else None
                self._process_result(result, has_queued_step=self._queued_step is not None)
            self._emit_pending_tokens(runs_ahead, has_new_tokens=result is not None)
        scheduler.release_finished()
        return requests

    def _discard_stale_tokens(self) -> None:
        """Drop the tokens that were computed ahead, if the model has changed since."""
        sequences = self._list_sequences_with_pending_tokens()
        is_stale = self._model_version != self.runner.model_version
        if is_stale or (sequences and not are_samples_equal(self._sample_weights(), self._weight_samples)):
            self._model_version = self.runner.model_version
            self._queued_step = None
            for sequence in sequences:
                sequence.pending_tokens.clear()

    def _validate_prefix_cache(self) -> None:
        """Forget cached prefixes unless the model provably computes what it did when they were cached."""
        if self._frozen_model or not self._has_unchecked_prefixes:
            return
        self._has_unchecked_prefixes = False
        checksum = None
        if self._prefix_caching and not self.runner.runs_python_modules:
            checksum = self.runner.graph_cache.snapshot.compute_weight_checksum()
        if checksum is None or checksum != self._weight_checksum:
            self.runner.slot_manager.invalidate_prefix_cache()
        self._weight_checksum = checksum

    def _launch_step(self, runs_ahead: bool) -> StepResult | None:
        # Tokens that are verified ahead of the caller are valid only while the model provably stays the same.
        allows_default_drafter = self.active_slot_count == 1 and (runs_ahead or not self.runner.runs_python_modules)
        sequences_with_tokens = self._list_sequences_with_pending_tokens()
        inputs: dict[SequenceGroup, list[SequenceInput]] = {}
        for group in self.scheduler.running:
            if group not in sequences_with_tokens:
                with _isolate_error(group):
                    sequences = group.prepare_inputs(allows_default_drafter)
                    is_decoding = group.prefill_complete
                    inputs[group] = sequences if is_decoding else list(map(self.scheduler.chunk_prefill, sequences))
        if not inputs:
            return None
        logits = self.runner.compute_logits([sequence for sequences in inputs.values() for sequence in sequences])
        logit_counts = {group: sum(sequence.logit_count for sequence in inputs[group]) for group in inputs}
        return self._select_tokens(logits, {group: count for group, count in logit_counts.items() if count})

    def _launch_next_step(self, result: StepResult) -> StepResult | None:
        """Queue the step after `result` on the device, from tokens that have not reached the host, if possible."""
        groups = self.scheduler.running
        if not self.runner.supports_lookahead or result.tokens is None:
            return None
        if list(result.logits) != groups or self.scheduler.can_admit:
            return None
        if not all(isinstance(group, SampledSequence) and group.allows_lookahead for group in groups):
            return None
        last_ids = result.tokens.device_ids.clamp(min=0)  # A negative id reports an error, which ends that row.
        logits = self.runner.queue_decode_step([group.slot_indices[0] for group in groups], last_ids)
        return None if logits is None else self._select_tokens(logits, dict.fromkeys(groups, 1), last_ids)

    def _select_tokens(
        self, logits: Tensor, logit_counts: dict[SequenceGroup, int], last_ids: Tensor | None = None
    ) -> StepResult:
        counts = list(logit_counts.values())
        rows: list[SamplingRow] = []
        row_counts = []
        logit_indices: list[int] = []
        for group, start in zip(logit_counts, accumulate(counts, initial=0), strict=False):
            group_rows = group.list_sampling_rows()
            rows += group_rows
            row_counts.append(len(group_rows))
            logit_indices += range(start, start + len(group_rows))
        group_logits = dict(zip(logit_counts, logits.split_with_sizes(counts), strict=True))
        if not rows:
            return StepResult(group_logits, row_counts, None)
        if len(rows) < len(logits):
            logits = logits[copy_to_device(torch.tensor(logit_indices, device="cpu"), logits.device)]
        selected_ids = select_tokens(logits, rows, self.runner.sampling_graphs, last_ids)
        return StepResult(group_logits, row_counts, TokenTransfer(selected_ids))

    def _process_result(self, result: StepResult, has_queued_step: bool) -> None:
        selected_ids = iter(result.tokens.wait_for_ids() if result.tokens else ())
        for (group, logits), row_count in zip(result.logits.items(), result.row_counts, strict=True):
            group_ids = list(islice(selected_ids, row_count))
            if has_queued_step:
                self.runner.slot_manager.slots[group.slot_indices[0]].token_ids.append(max(group_ids[0], 0))
            if not group.done:
                group.prefill_complete = True
                with _isolate_error(group):
                    group.process_logits(logits, group_ids)

    def _emit_pending_tokens(self, runs_ahead: bool, has_new_tokens: bool) -> None:
        """Emit the tokens that the default drafter gained: all at once, or one per step while the model may change."""
        for sequence in self._list_sequences_with_pending_tokens():
            with _isolate_error(sequence):
                sequence.emit_token()
                while runs_ahead and sequence.pending_tokens and not sequence.done:
                    sequence.emit_token()
            if sequence.pending_tokens and has_new_tokens:
                self._weight_samples = self._sample_weights()

    def _sample_weights(self) -> list[Tensor]:
        return self.runner.graph_cache.snapshot.sample_weights()

    def _list_sequences_with_pending_tokens(self) -> list[SampledSequence]:
        return [
            group for group in self.scheduler.running if isinstance(group, SampledSequence) and group.pending_tokens
        ]


@contextmanager
def _isolate_error(group: SequenceGroup) -> Iterator[None]:
    """Store an error in the group's request, for whoever reads it, so that the rest of the batch continues."""
    try:
        yield
    except Exception as error:
        group.request.error = error


class Stream:
    """An iterator over text deltas, which join to `completion.text`. Closing it frees its slot.

    Raises:
        ZooError: If the request is a search, or has more than one sample.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        if request.config.is_search:
            raise ZooError("beams cannot be streamed: the best is known only at the end. Use generate, or beams=1.")
        if request.config.options.n > 1:
            raise ZooError(f"n: a stream has one sample, got n={request.config.options.n}. Use generate for more.")
        self._engine = engine
        self._request = engine.add_request(request)
        self._delta_count = 0

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        text_deltas = self._request.outputs[0].text_deltas
        while self._delta_count == len(text_deltas):
            if self._request.done:
                raise self._request.error or StopIteration
            self._engine.step()
        self._delta_count += 1
        return text_deltas[self._delta_count - 1]

    def close(self) -> None:
        """Cancel the request."""
        self._engine.cancel(self._request)

    @property
    def completion(self) -> Completion:
        """The whole result. Reading it before the end generates the rest."""
        return self._engine.finish(self._request)[0]
