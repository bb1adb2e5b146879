"""The units of scheduling: a sampled sequence, a beam search, or the scoring of a prompt."""

from collections import deque
from dataclasses import dataclass, field

from torch import Tensor

from zoo.errors import ZooError
from zoo.generation.completion import Logprob
from zoo.generation.model_runner import MAX_DECODE_TOKENS_PER_ROW, ModelRunner
from zoo.generation.request import Request
from zoo.generation.sampling import ERROR_MESSAGES, NO_ALLOWED_TOKEN, SamplingRow
from zoo.generation.sequence_input import SequenceInput
from zoo.generation.speculative import Speculator
from zoo.interfaces.decoding import Search
from zoo.registry.part_config import PartConfig

SCORED_TOKENS_PER_STEP = 128


class SequenceGroup:
    """Sequences of one request that hold KV cache slots and advance together.

    At each step, the engine runs the inputs of all groups in one batch, and passes each group its logits.
    """

    max_slot_count = 1

    def __init__(self, request: Request, runner: ModelRunner, sample_index: int = 0) -> None:
        self.request = request
        self.runner = runner
        self.selector = request.create_token_selector(sample_index)
        self.slot_indices: list[int] = []
        self.prefill_complete = False
        config = request.config
        parts = [config.sampler, *config.processors, *config.options.guards]
        has_custom_drafter = config.drafter is not None and not config.uses_default_drafter
        # A registered part has no reference to the model. The caller's own objects, and a drafter, may change it.
        self.runs_caller_code = has_custom_drafter or not all(isinstance(part, PartConfig) for part in parts)

    @property
    def done(self) -> bool:
        """Whether the group needs no more steps."""
        return self.request.done

    def prepare_inputs(self, allows_default_drafter: bool) -> list[SequenceInput]:
        """Return the sequences that the next forward pass must process."""
        raise NotImplementedError

    def list_sampling_rows(self) -> list[SamplingRow]:
        """Return a row for each logit of the prepared inputs, or none if the group selects its tokens itself."""
        return []

    def process_logits(self, logits: Tensor, selected_ids: list[int]) -> None:
        """Advance by the `logits` of the prepared inputs, and the tokens selected for `list_sampling_rows`."""
        raise NotImplementedError


class SampledSequence(SequenceGroup):
    """One sequence whose tokens a sampler selects. A forward pass also verifies its draft tokens, if it has any.

    Attributes:
        token_ids: The prompt and the emitted tokens.
        pending_tokens: Tokens that have been verified, and not yet emitted to the output.
    """

    def __init__(self, request: Request, runner: ModelRunner, sample_index: int) -> None:
        super().__init__(request, runner, sample_index)
        self.output = request.outputs[sample_index]
        self.token_ids = list(request.prompt_ids)
        self.pending_tokens: deque[tuple[int, Logprob | None]] = deque()
        self.has_default_draft = False
        self._draft_ids: list[int] = []
        self._draft_is_forced = False
        drafter = request.config.drafter
        self._speculator = None if drafter is None else Speculator(drafter, request, runner, sample_index)

    @property
    def done(self) -> bool:
        return bool(self.output.finish_reason or self.request.error)

    @property
    def allows_lookahead(self) -> bool:
        """Whether the step after the one in progress can be queued before that one's token is known."""
        request = self.request
        return (
            self.selector.batch_key is not None
            and request.config.options.logprobs is None
            and (self._speculator is None or request.config.uses_default_drafter)
            and not self._draft_ids
            and len(self.output.token_ids) + 1 < request.max_new_tokens
            and len(self.token_ids) < request.context_length
        )

    def prepare_inputs(self, allows_default_drafter: bool) -> list[SequenceInput]:
        window = self.request.get_context_window(self.token_ids)
        self._draft_ids = self._propose_draft(len(window), allows_default_drafter) if self.prefill_complete else []
        is_speculative = bool(self._draft_ids) and not self._draft_is_forced
        self.has_default_draft = is_speculative and self.request.config.uses_default_drafter
        return [SequenceInput(self.slot_indices[0], window + self._draft_ids, len(self._draft_ids) + 1)]

    def list_sampling_rows(self) -> list[SamplingRow]:
        if self.selector.batch_key is None:
            return []
        draft_counts = range(1, len(self._draft_ids) + 1)
        histories = [self.token_ids, *(self.token_ids + self._draft_ids[:count] for count in draft_counts)]
        return [SamplingRow(self.selector, token_ids) for token_ids in histories]

    def process_logits(self, logits: Tensor, selected_ids: list[int]) -> None:
        # Each token is selected as it would be without a draft. A correct draft token only makes the next row valid.
        alternative_count = self.request.config.options.logprobs
        for index, draft_id in enumerate([*self._draft_ids, None]):
            token_id = selected_ids[index] if selected_ids else self._select_token(logits[index])
            logprob = None
            if alternative_count is not None and token_id >= 0:
                logprob = Logprob.from_logits(token_id, logits[index], alternative_count)
            self.pending_tokens.append((token_id, logprob))
            if not (self.has_default_draft and selected_ids):
                self.emit_token()
            if self.done or token_id != draft_id:
                break
        if self._draft_ids and not self._draft_is_forced and self._speculator is not None:
            self._speculator.record_verification(len(self._draft_ids), accepted_count=index)

    def emit_token(self) -> None:
        """Move the first pending token to the output, or raise `ZooError` if its selection failed."""
        token_id, logprob = self.pending_tokens.popleft()
        if token_id < 0:
            raise ZooError(ERROR_MESSAGES[token_id])
        self.token_ids.append(token_id)
        self.output.append_token(token_id, logprob)

    def _select_token(self, logits: Tensor) -> int:
        return self.selector.select_token(logits.cpu(), self.token_ids)

    def _propose_draft(self, window_length: int, allows_default_drafter: bool) -> list[int]:
        request = self.request
        remaining_count = request.max_new_tokens - len(self.output.token_ids) - 1
        max_count = min(remaining_count, request.context_length - window_length, MAX_DECODE_TOKENS_PER_ROW - 1)
        if max_count <= 0:
            return []
        max_count = self.runner.slot_manager.limit_draft_length(window_length, max_count)
        forced_ids = self.selector.get_forced_tokens(self.token_ids)[:max_count]
        self._draft_is_forced = bool(forced_ids)
        if forced_ids and self._speculator is not None:
            self._speculator.record_forced_tokens()
        if forced_ids or max_count == 0 or self._speculator is None:
            return forced_ids
        if request.config.uses_default_drafter and not allows_default_drafter:
            return []
        return self._speculator.propose_draft(self.slot_indices[0], self.token_ids, max_count, remaining_count)


class PromptLogprobsSequence(SequenceGroup):
    """Computes the log-probabilities of the prompt's own tokens. The request's samples then reuse its KV cache."""

    @property
    def done(self) -> bool:
        return self.request.prompt_is_scored or self.request.error is not None

    def prepare_inputs(self, allows_default_drafter: bool) -> list[SequenceInput]:
        prompt_ids = self.request.prompt_ids
        scored_count = len(self.request.prompt_logprobs)
        end = min(scored_count + SCORED_TOKENS_PER_STEP, len(prompt_ids) - 1)
        return [SequenceInput(self.slot_indices[0], prompt_ids[:end], end - scored_count)]

    def process_logits(self, logits: Tensor, selected_ids: list[int]) -> None:
        request = self.request
        self.prefill_complete = False  # The samples wait until the whole prompt is cached.
        unscored_ids = request.prompt_ids[len(request.prompt_logprobs) + 1 :]
        alternative_count = request.config.options.logprobs or 0
        for token_id, row in zip(unscored_ids, logits.cpu(), strict=False):
            request.prompt_logprobs.append(Logprob.from_logits(token_id, row, alternative_count))
        request.prompt_is_scored = len(request.prompt_logprobs) == len(request.prompt_ids) - 1


@dataclass
class Branch:
    """One continuation of a search, without the prompt."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


class BeamSearchGroup(SequenceGroup):
    """The branches of a `Search`, each in a slot of its own."""

    def __init__(self, request: Request, runner: ModelRunner) -> None:
        super().__init__(request, runner)
        self._search: Search = self.selector.sampler
        self.max_slot_count = self._search.width
        self._branches = [Branch()]
        self._finished_logprobs: dict[tuple[int, ...], list[Logprob]] = {}

    def prepare_inputs(self, allows_default_drafter: bool) -> list[SequenceInput]:
        request = self.request
        return [
            SequenceInput(slot_index, request.get_context_window(request.prompt_ids + branch.token_ids))
            for slot_index, branch in zip(self.slot_indices, self._branches, strict=True)
        ]

    def process_logits(self, logits: Tensor, selected_ids: list[int]) -> None:
        request = self.request
        logits = logits.cpu()
        alternative_count = request.config.options.logprobs
        branch_ids = [branch.token_ids for branch in self._branches]
        histories = [request.prompt_ids + token_ids for token_ids in branch_ids]
        logprobs = self.selector.apply_processors(logits.log_softmax(-1), histories)

        def extend_branch(parent_index: int, token_id: int) -> Branch:
            parent = self._branches[parent_index]
            child = Branch([*parent.token_ids, token_id], list(parent.logprobs))
            if alternative_count is not None:
                child.logprobs.append(Logprob.from_logits(token_id, logits[parent_index], alternative_count))
            return child

        def ends_sequence(token_ids: list[int]) -> bool:
            if not request.ends_sequence(token_ids):
                return False
            finished = extend_branch(branch_ids.index(token_ids[:-1]), token_ids[-1])
            self._finished_logprobs[tuple(token_ids)] = finished.logprobs
            return True

        if extensions := self._search.extend(logprobs, branch_ids, ends_sequence):
            self._branches = [extend_branch(parent_index, token_id) for parent_index, token_id in extensions]
            self._reassign_slots([parent_index for parent_index, _ in extensions])
        else:
            self._write_outputs()

    def _reassign_slots(self, parent_indices: list[int]) -> None:
        """Give each parent's slot to its first child, and a copy to each other child."""
        slot_manager = self.runner.slot_manager
        parent_slots = self.slot_indices
        for index, slot_index in enumerate(parent_slots):
            if index not in parent_indices:
                slot_manager.free_slot(slot_index)
        self.slot_indices = []
        for parent_index in parent_indices:
            slot_index = parent_slots[parent_index]
            is_taken = slot_index in self.slot_indices
            self.slot_indices.append(slot_manager.fork_slot(slot_index) if is_taken else slot_index)

    def _write_outputs(self) -> None:
        outputs = self.request.outputs
        hypotheses = self._search.best()[: len(outputs)]
        if not hypotheses:
            raise ZooError(ERROR_MESSAGES[NO_ALLOWED_TOKEN])
        del outputs[len(hypotheses) :]  # A constraint may allow fewer than `n` continuations.
        for output, hypothesis in zip(outputs, hypotheses, strict=True):
            logprobs = iter(self._finished_logprobs.get(tuple(hypothesis.token_ids), ()))
            output.score = hypothesis.score
            for token_id in hypothesis.token_ids:
                if not output.finish_reason:
                    output.append_token(token_id, next(logprobs, None))
            output.set_finish_reason("stop")
