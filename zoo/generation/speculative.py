"""Speculative decoding: when to draft, how many tokens, and the drafter's view of the model."""

import time
from functools import cached_property
from typing import Any

from torch import Tensor

from zoo.acceleration.decode_costs import DecodeCosts
from zoo.acceleration.graph_cache import get_graph_cache
from zoo.errors import ZooError
from zoo.generation.model_runner import ModelRunner
from zoo.generation.sequence_input import SequenceInput
from zoo.interfaces.decoding import Draft, Drafter
from zoo.model.transformer import Transformer
lazy from zoo.generation.request import Request
lazy from zoo.generation.sampling import TokenSelector

MAX_BACKOFF_STEPS = 8
PROBE_INTERVAL_STEPS = 16  # While drafting does not pay, one step in so many still drafts, to update the estimates.
PRIOR_TOKEN_COUNT = 4  # The weight of earlier requests in the estimate of acceptance.
ESTIMATE_DECAY = 0.95  # The weight of earlier drafts in the estimate of acceptance.
SHORT_DRAFT_LENGTHS = (0, 2, 5)  # Few, since each needs its own graph. They fill whole tiles of the kernels.
ASSUMED_COST_PER_ROW = 0.05  # Relative to a step with one token, until a step with more has been timed.


def get_drafter_arguments(model: Transformer) -> dict[str, Any]:
    """Return the arguments that a drafter's constructor may ask for, beside those of every decoding part."""
    return {"target": model, "draft_weights": get_graph_cache(model).draft_weights}


class Speculator:
    """Drafts for one sequence.

    A drafter that the caller chose always runs, with a length that follows recent acceptance. The default drafter
    runs only for a lone sequence, with the length that gives the most tokens per second by measured costs.
    """

    def __init__(self, drafter: Drafter, request: Request, runner: ModelRunner, sample_index: int) -> None:
        self._drafter = drafter
        self._request = request
        self._runner = runner
        self._sample_index = sample_index
        self._max_draft_length = request.config.options.draft_tokens
        self._recent_draft_length = self._max_draft_length
        self._backoff_steps = 0
        self._rejected_draft_count = 0  # Consecutive drafts without an accepted token.
        self._steps_since_draft = 0
        self._has_drafted = False

        # Decayed totals. They start from the acceptance rate of earlier requests.
        self._accepted_count = PRIOR_TOKEN_COUNT * runner.graph_cache.acceptance_rate
        self._mismatch_count = PRIOR_TOKEN_COUNT - self._accepted_count

    def propose_draft(self, slot_index: int, token_ids: list[int], max_count: int, remaining_count: int) -> list[int]:
        """Return up to `max_count` tokens to follow `token_ids`, of which `remaining_count` more may be generated."""
        self._backoff_steps -= 1
        self._steps_since_draft += 1
        if self._backoff_steps >= 0:
            return []
        costs = self._runner.graph_cache.cost_table.get_costs(min(len(token_ids), self._request.context_length) - 1)
        if not self._request.config.uses_default_drafter:
            draft_length = self._recent_draft_length
        elif self._runner.supports_default_speculation and self._drafter.pays(remaining_count):
            draft_length = self._compute_best_draft_length(costs, max_count)
        else:
            return []
        if draft_length == 0:
            return []

        if not self._has_drafted:
            self._has_drafted = True
            self._runner.graph_cache.validate_weight_samples(self._runner.model)
        start_time = time.perf_counter()
        graphs = self._runner.graph_cache.graphs
        warmup_count = graphs.warmup_count
        draft_ids = self._run_drafter(slot_index, token_ids, min(draft_length, max_count), remaining_count)
        if draft_ids and graphs.warmup_count == warmup_count and self._request.config.uses_default_drafter:
            costs.record_draft(len(draft_ids), time.perf_counter() - start_time)
        return draft_ids

    def record_forced_tokens(self) -> None:
        """Pause the default drafter. More forced tokens usually follow soon, and drafting those would waste passes."""
        if self._request.config.uses_default_drafter:
            self._backoff_steps = MAX_BACKOFF_STEPS

    def record_verification(self, draft_length: int, accepted_count: int) -> None:
        """Update the draft length and the backoff after `accepted_count` of `draft_length` tokens were accepted."""
        self._accepted_count = self._accepted_count * ESTIMATE_DECAY + accepted_count
        self._mismatch_count = self._mismatch_count * ESTIMATE_DECAY + (accepted_count < draft_length)
        if self._request.config.uses_default_drafter:
            self._runner.graph_cache.acceptance_rate = self._acceptance_rate
        self._recent_draft_length = min(max(accepted_count, self._recent_draft_length - 3) + 2, self._max_draft_length)
        self._rejected_draft_count = 0 if accepted_count else self._rejected_draft_count + 1
        self._backoff_steps = min(self._rejected_draft_count - 1, MAX_BACKOFF_STEPS)
        self._steps_since_draft = 0

    @property
    def _acceptance_rate(self) -> float:
        return self._accepted_count / (self._accepted_count + self._mismatch_count)

    def _compute_best_draft_length(self, costs: DecodeCosts, max_count: int) -> int:
        decode_seconds = costs.step_seconds
        if 1 not in decode_seconds:
            return 0
        allowed_lengths = [length for length in SHORT_DRAFT_LENGTHS if length < self._max_draft_length]
        allowed_lengths.append(self._max_draft_length)
        draft_length = compute_best_draft_length(
            acceptance_rate=self._acceptance_rate,
            draft_token_seconds=costs.draft_token_seconds,
            decode_seconds=decode_seconds,
            draft_lengths=[length for length in allowed_lengths if length <= max_count],
        )
        if draft_length == 0 and self._steps_since_draft >= PROBE_INTERVAL_STEPS:
            return min(2, self._max_draft_length)
        return draft_length

    def _run_drafter(self, slot_index: int, token_ids: list[int], max_count: int, remaining_count: int) -> list[int]:
        request = self._request
        window = request.get_context_window(token_ids)

        def run_draft_pass(draft_ids: list[int], logit_count: int) -> Tensor:
            if self._runner.has_observers:
                raise ZooError("Draft.run is unavailable for a model with a forward hook or a patched forward.")
            return self._runner.compute_logits([SequenceInput(slot_index, window + draft_ids, logit_count)]).cpu()

        select_token = self._draft_selector.select_token
        draft = Draft(list(token_ids), request.source_ids, max_count, remaining_count, select_token, run_draft_pass)
        try:
            with self._runner.rollback_on_exit(slot_index, window[:-1]):
                draft_ids = self._drafter.propose(draft)[:max_count]
        except ZooError:
            return []
        last_id = request.config.injected_arguments["vocab_size"] - 1
        return [min(max(int(token_id), 0), last_id) for token_id in draft_ids]

    @cached_property
    def _draft_selector(self) -> TokenSelector:
        return self._request.create_token_selector(self._sample_index, drafting=True)


def compute_best_draft_length(
    acceptance_rate: float, draft_token_seconds: float, decode_seconds: dict[int, float], draft_lengths: list[int]
) -> int:
    """Return the element of `draft_lengths` that maximizes the expected tokens per second.

    Args:
        acceptance_rate: The probability that a draft token is accepted if those before it were.
        draft_token_seconds: The time to draft one token.
        decode_seconds: The measured time of a decode step by its token count. It must include the count 1.
        draft_lengths: The candidates, in ascending order.
    """

    def compute_tokens_per_second(length: int) -> float:
        expected_tokens = sum(acceptance_rate**count for count in range(length + 1))
        return expected_tokens / (_estimate_step_seconds(decode_seconds, length + 1) + length * draft_token_seconds)

    return max(draft_lengths, key=compute_tokens_per_second)


def _estimate_step_seconds(decode_seconds: dict[int, float], token_count: int) -> float:
    """Interpolate between the measured token counts. Fewer tokens never take longer than more."""
    lower_count = max(count for count in decode_seconds if count <= token_count)
    higher_counts = sorted(count for count in decode_seconds if count > token_count)
    seconds_per_row = decode_seconds[1] * ASSUMED_COST_PER_ROW
    if higher_counts:
        seconds_per_row = (decode_seconds[higher_counts[0]] - decode_seconds[lower_count]) / (
            higher_counts[0] - lower_count
        )
    seconds = decode_seconds[lower_count] + (token_count - lower_count) * seconds_per_row
    return min([seconds, *(decode_seconds[count] for count in higher_counts)])
