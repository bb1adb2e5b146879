"""Measured durations of a lone sequence's steps, from which the default drafter chooses its length."""

from collections import defaultdict, deque

SAMPLE_COUNT = 5
DRAFT_DECAY = 0.95  # The weight of earlier drafts in the estimate of their cost.
LENGTH_UNIT = 512  # Lengths up to this share one set of costs, and so do those within each later doubling.


class DecodeCosts:
    """The costs within one range of sequence lengths. `is_short` marks the first range."""

    def __init__(self, is_short: bool) -> None:
        self._is_short = is_short
        self._step_samples = defaultdict[int, deque[float]](lambda: deque(maxlen=SAMPLE_COUNT))
        self._draft_seconds = 0.0
        self._drafted_count = 0.0

    @property
    def step_seconds(self) -> dict[int, float]:
        """The duration of a decode step, by token count."""
        # The first sample may include compiling a kernel, and any may include another process's load.
        return {count: min(list(samples)) for count, samples in list(self._step_samples.items()) if len(samples) > 1}

    @property
    def draft_token_seconds(self) -> float:
        """The time to draft one token, or 0 if none has been timed."""
        return self._draft_seconds / self._drafted_count if self._drafted_count else 0.0

    def record_step(self, token_count: int, seconds: float, is_warmup: bool = False) -> None:
        # A warm-up step is slower than its replay. With drafts, it would stop the drafting before a graph is captured.
        # Without, it makes drafts look better than they are, which is harmless only in a short sequence.
        if not is_warmup or (token_count == 1 and self._is_short):
            self._step_samples[token_count].append(seconds)

    def record_draft(self, token_count: int, seconds: float) -> None:
        # A draft costs less per token than a real step, unless it included one-time work such as quantizing.
        if seconds <= self.step_seconds.get(1, seconds) * token_count * 1.5:
            self._draft_seconds = self._draft_seconds * DRAFT_DECAY + seconds
            self._drafted_count = self._drafted_count * DRAFT_DECAY + token_count


class DecodeCostTable:
    """Costs by sequence length. In a long sequence the KV cache takes much of a step, and a draft reads all of it."""

    def __init__(self) -> None:
        self._costs_by_range = {0: DecodeCosts(is_short=True)}

    def get_costs(self, sequence_length: int) -> DecodeCosts:
        range_index = (sequence_length // LENGTH_UNIT).bit_length()
        if range_index not in self._costs_by_range:
            self._costs_by_range[range_index] = DecodeCosts(is_short=False)
        return self._costs_by_range[range_index]
