"""Base classes of the parts that turn logits into text: processors, samplers, guards and drafters.

Samplers and processors are created for each request. Before the `*`, their constructors may ask for `tokenizer`,
`vocab_size`, `prompt_length`, `source_ids`, `max_new_tokens`, `end_tokens` and `n`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Generator, Tensor

PADDING_ID = -1


class Processor:
    """A logits processor: edits the logits before sampling, and bans a token by giving it minus infinity.

    Its registered name is a keyword of `generate`, which sets its first option, or all its options from a dict.
    """

    order: ClassVar[int] = 30
    """Lower runs earlier. Bans are at 10, penalties at 20, temperature at 40 and cutoffs from 50."""

    samples: ClassVar[bool] = False
    """Whether using the processor enables random sampling instead of greedy decoding."""

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Return the processed logits.

        The result must depend on the arguments alone, because beam search and speculative decoding revisit positions.

        Args:
            logits: Float32 `[batch, vocab]` on the CPU. They may be changed in place.
            token_ids: Each row's ids so far, prompt included, `[batch, time]`.
        """
        raise NotImplementedError

    def get_forced_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Return the tokens that must follow `token_ids`, the prompt and the output so far, if there are any.

        The engine verifies them as a draft, so that they take one forward pass together.
        """
        return []


class BatchedProcessor(Processor):
    """A processor that handles the rows of many requests in one call, on the model's device.

    Implement `process_batch` instead of `__call__`. It may be replayed from a CUDA graph, so it must not branch on a
    tensor's value or copy data between the host and the device.
    """

    reads_token_ids: ClassVar[bool] = False
    """Whether `process_batch` needs `token_ids`."""

    row_values: tuple[float, ...] = ()
    """This request's options, which `process_batch` receives as one row of `values`."""

    batch_key: Hashable = None
    """Everything else that `process_batch` reads from `self`. Only requests with equal keys share a call."""

    def process_batch(self, logits: Tensor, values: Tensor, token_ids: Tensor) -> Tensor:
        """Return the processed logits.

        Args:
            logits: Float32 `[batch, vocab]`. They may be changed in place.
            values: Each row's `row_values`, float32 `[batch, len(row_values)]`.
            token_ids: Each row's ids so far, `[batch, time]`, padded on the right with -1. Unless `reads_token_ids`
                is set, `time` may be 0.
        """
        raise NotImplementedError

    def __call__(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        values = torch.tensor([self.row_values], dtype=torch.float32, device=logits.device)
        return self.process_batch(logits, values.expand(len(logits), -1), token_ids)


class Sampler:
    """Selects the next token from processed logits."""

    def __call__(self, logits: Tensor, generator: Generator) -> Tensor:
        """Return one token id for each row, `[batch]`, and never a banned one.

        Args:
            logits: Float32 `[batch, vocab]` on the CPU.
            generator: The only allowed source of randomness. Its seed derives from the request's seed, the sample's
                index and the position, so a seed gives the same text alone, in a batch and under speculation.
        """
        raise NotImplementedError

    @classmethod
    def wanted(cls, options: dict[str, Any]) -> bool:
        """Return whether these values of its keywords enable the sampler: `beams=1` does not enable beam search."""
        return True


class BatchedSampler(Sampler):
    """A sampler without options that handles the rows of many requests in one call, on the model's device.

    Implement `sample_batch` instead of `__call__`. The rules of `BatchedProcessor` for CUDA graphs apply.
    """

    @classmethod
    def sample_batch(cls, logits: Tensor, seeds: Tensor) -> Tensor:
        """Return one token id for each row of `logits`, as a function of that row and its int64 entry in `seeds`."""
        raise NotImplementedError

    def __call__(self, logits: Tensor, generator: Generator) -> Tensor:
        seeds = torch.randint(2**62, (len(logits),), generator=generator)
        return self.sample_batch(logits, seeds.to(logits.device))


@dataclass(frozen=True)
class Hypothesis:
    """A finished continuation of a search."""

    token_ids: list[int]
    """The generated ids, without the prompt."""

    score: float
    """Higher is better."""


class Search(Sampler):
    """A sampler that follows several continuations at once, as beam search does, and ranks them at the end."""

    width: int
    """The maximum number of open branches."""

    def extend(
        self, logprobs: Tensor, branches: list[list[int]], ends: Callable[[list[int]], bool]
    ) -> list[tuple[int, int]]:
        """Return the next branches, each as (parent index, token id), or an empty list when the search is over.

        Args:
            logprobs: Processed log-probabilities, one row for each branch.
            branches: The ids generated so far. The first call receives one empty list.
            ends: Returns whether a continuation is finished. A finished one must not be extended.
        """
        raise NotImplementedError

    def best(self) -> list[Hypothesis]:
        """Return the finished continuations, best first."""
        raise NotImplementedError


class Guard:
    """Checks the prompt and the output, and blocks or redacts what it finds. One instance serves many requests."""

    action: Literal["block", "redact"] = "block"
    """Whether a match ends the request, or is replaced by `replacement`."""

    replacement: str = "[redacted]"
    """The text that stands in for a redacted span."""

    def find(self, text: str) -> list[tuple[int, int]]:
        """Return the (start, end) of each offending span of `text`."""
        raise NotImplementedError

    def settled(self, text: str) -> int:
        """Return the length of the safe prefix: further text cannot make it match, and it affects no later match.

        A stream releases only that prefix. The default releases nothing until the output is complete.
        """
        return 0


@dataclass(frozen=True)
class Draft:
    """The input of a drafter."""

    token_ids: list[int]
    """A copy of the sequence so far, prompt included."""

    source_ids: Sequence[int]
    """The encoder's input, which is empty for a decoder-only model."""

    limit: int
    """The maximum number of draft tokens."""

    remaining: int
    """How many more tokens the request may generate."""

    choose: Callable[[Tensor, list[int]], int]
    """`choose(logits, ids)` selects the token after `ids` as the request would, with the same random numbers."""

    run: Callable[[list[int], int], Tensor]
    """`run(more, count)` returns the model's last `count` logits for `token_ids + more`, using the request's KV cache.

    Hooks must see no draft pass, so for a model with a hook or a patched `forward` it raises `ZooError`. A `ZooError`
    from `choose` or `run` that the drafter does not catch gives an empty draft.
    """


class Drafter:
    """Proposes draft tokens for speculative decoding. The model verifies them, so a wrong one only costs time.

    One instance serves many requests. Its constructor may ask for `target`, the verifying model, and for
    `draft_weights`, an int8 copy of the target's linear layers that `Draft.run` uses
    inside `draft_weights.override_weights()`.
    """

    def propose(self, draft: Draft) -> list[int]:
        """Return up to `draft.limit` tokens to follow `draft.token_ids`."""
        raise NotImplementedError

    def pays(self, remaining: int) -> bool:
        """Return whether to propose tokens now, with `remaining` tokens to go. Only the default drafter is asked."""
        return True
