"""Checks of samplers, logits processors, guards and drafters."""

from typing import Any

import torch
from torch import Tensor

from zoo.generation.engine import Engine
from zoo.generation.speculative import get_drafter_arguments
from zoo.generation.text import GuardChain
from zoo.interfaces.decoding import Draft
from zoo.testing.assertions import assert_close, assert_true
from zoo.testing.part_under_test import PartUnderTest

VOCAB_SIZE = 256
PROMPTS = ["one two one two one", "a", "three, three"]
GUARDED_TEXT = "Write to ann@example.com, or call 555-123-4567.\nThe SECRET password is a secret, naïve  as it is."
GENERATION_OPTION_BY_KIND = {"sampler": "sampler", "processor": "processors", "guard": "guards"}


def chooses_allowed_tokens_by_its_generator(part: PartUnderTest) -> None:
    """A sampler returns one token id for each row, never a banned one, and one seed gives one result."""
    sampler = _create_instance(part)
    logits = torch.randn(32, VOCAB_SIZE)
    logits[:, ::2] = -torch.inf
    logits[0, :-1] = -torch.inf
    token_ids = sampler(logits.clone(), torch.Generator().manual_seed(1))
    repeated_ids = sampler(logits.clone(), torch.Generator().manual_seed(1))
    assert_true(
        token_ids.shape == (32,) and not token_ids.is_floating_point(),
        f"It returns {token_ids.dtype} {list(token_ids.shape)}, expected integer token ids [batch].",
    )
    chosen_logits = logits.gather(1, token_ids[:, None].long())
    assert_true(chosen_logits.isfinite().all(), "It chose a banned token, one whose logit is minus infinity.")
    assert_true(
        torch.equal(token_ids, repeated_ids),
        "One seed gave two results. Draw only from `generator`, and keep no state.",
    )


def returns_logits_that_depend_on_its_row_alone(part: PartUnderTest) -> None:
    """A processor is a pure function of one row's logits and token ids."""
    processor = _create_instance(part)
    token_ids = torch.randint(1, 9, (3, 8))
    logits = torch.randn(3, VOCAB_SIZE)
    logits[:, 200:] = -torch.inf
    processed = processor(logits.clone(), token_ids)
    assert_true(
        isinstance(processed, Tensor) and processed.shape == logits.shape,
        "It must return logits, [batch, vocab].",
    )
    assert_true((processed < torch.inf).all(), "It returns NaN or infinity. A banned token arrives as minus infinity.")
    assert_close(
        processor(logits.clone(), token_ids),
        processed,
        "Two equal calls differ. Compute the result from `token_ids`, and keep no state.",
    )
    assert_close(
        processor(logits[1:2].clone(), token_ids[1:2]),
        processed[1:2],
        "A row's result depends on the other rows.",
    )


def finds_the_same_in_a_stream(part: PartUnderTest) -> None:
    """A guard returns valid spans, and filters a text identically whether it is whole or streamed."""
    guard = _create_instance(part)
    for start, end in guard.find(GUARDED_TEXT):
        assert_true(
            0 <= start < end <= len(GUARDED_TEXT),
            f"`find` returned ({start}, {end}), which is not a span of a text of length {len(GUARDED_TEXT)}.",
        )
    chain = GuardChain([guard])
    streamed_text = ""
    for length, character in enumerate(GUARDED_TEXT, 1):
        streamed_text += chain.filter_text(character, length == len(GUARDED_TEXT))
        if chain.guard_result == "blocked":
            break
    whole_text = GuardChain([guard]).filter_text(GUARDED_TEXT, True)
    assert_true(
        streamed_text == whole_text,
        f"A stream gave {streamed_text!r} and the whole text {whole_text!r}. `settled` releases too much.",
    )


def gives_the_same_text_alone_and_in_a_batch(part: PartUnderTest) -> None:
    """With one seed, a prompt gets the same tokens alone and in a batch."""
    model = part.build_host_model()
    options: dict[str, Any] = {"max_new_tokens": 8, "seed": 1, "stop_tokens": [0]}
    options[GENERATION_OPTION_BY_KIND[part.kind]] = part.table
    unbatched_ids = [model.generate(prompt, **options).token_ids for prompt in PROMPTS]
    batched_ids = [completion.token_ids for completion in model.generate_batch(PROMPTS, **options)]
    assert_true(
        batched_ids == unbatched_ids,
        "Its text changes with the batch. It shares state between requests, or uses the global random generator.",
    )


def proposes_valid_tokens(part: PartUnderTest) -> None:
    """A drafter proposes at most `draft.limit` token ids, all in the vocabulary."""

    def choose_token(logits: Tensor, token_ids: list[int]) -> int:
        return int(logits.argmax())

    def sample_logits(draft_ids: list[int], logit_count: int) -> Tensor:
        return torch.randn(logit_count, VOCAB_SIZE)

    drafter = _create_instance(part)
    for token_ids in ([7], [1, 2, 3, 1, 2, 3, 1, 2]):
        draft = Draft(token_ids, source_ids=[], limit=3, remaining=9, choose=choose_token, run=sample_logits)
        draft_ids = list(drafter.propose(draft))
        assert_true(
            len(draft_ids) <= 3 and all(0 <= token_id < VOCAB_SIZE for token_id in draft_ids),
            f"It proposed {draft_ids}, expected at most limit=3 token ids below vocab_size={VOCAB_SIZE}.",
        )


def leaves_the_text_unchanged(part: PartUnderTest) -> None:
    """Speculative decoding with the drafter gives the text of plain decoding."""
    model = part.build_host_model()
    expected = model.generate_batch(PROMPTS, max_new_tokens=10, draft=None)
    actual = model.generate_batch(PROMPTS, max_new_tokens=10, draft=part.table)
    assert_true(actual == expected, "Speculative decoding changed the text. It must not modify the lists in `draft`.")


def _create_instance(part: PartUnderTest) -> Any:
    model = part.build_host_model()
    injected_arguments = Engine(model).create_config(stop_tokens=[0]).injected_arguments
    return part.create_instance(injected_arguments | get_drafter_arguments(model) | {"prompt_length": 8})
