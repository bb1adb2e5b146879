"""The keywords of `generate` as static types for editors, and other libraries' names for them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class CommonGenerationOptions(TypedDict, total=False, extra_items=Any):  # type: ignore[call-arg]
    """The keywords of `generate` other than `n`, which determines its return type.

    Plugins add further keywords. None disables a default that the model's variant sets.
    """

    max_new_tokens: int | None
    min_new_tokens: int | None
    max_total_tokens: int | None
    min_total_tokens: int | None
    seed: int | None
    temperature: float | None
    top_h: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    repetition_penalty: float | None
    encoder_repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    sequence_bias: Sequence[tuple[Sequence[int], float]] | None
    begin_suppress_tokens: Sequence[int] | None
    exponential_decay_length_penalty: tuple[int, float] | None
    forced_tokens: Sequence[int] | None
    first_token: int | str | None
    last_token: int | str | None
    beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    ignore_end: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    slide: bool | None
    logprobs: int | None
    score_prompt: bool | None
    skip_special: bool | None
    compile: bool | None
    sampler: object
    processors: object
    guards: object
    draft: object
    draft_tokens: int | None


class GenerationOptions(CommonGenerationOptions, total=False):
    """The keywords of `generate`. The Generation page describes each of them."""

    n: int | None


FOREIGN_OPTION_NAMES = {
    # transformers
    "max_length": "max_total_tokens",
    "min_length": "min_total_tokens",
    "do_sample": "temperature",
    "num_beams": "beams",
    "num_return_sequences": "n",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "eos_token_id": "stop_tokens",
    "stop_strings": "stop",
    "forced_bos_token_id": "first_token",
    "forced_eos_token_id": "last_token",
    "suppress_tokens": "logit_bias",
    "bad_words_ids": "sequence_bias",
    "output_scores": "logprobs",
    "logits_processor": "processors",
    "assistant_model": "draft",
    "num_assistant_tokens": "draft_tokens",
    "prompt_lookup_num_tokens": "draft_tokens",
    # vLLM
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "beam_width": "beams",
    "use_beam_search": "beams",
    "stop_token_ids": "stop_tokens",
    "ignore_eos": "ignore_end",
    "skip_special_tokens": "skip_special",
    "prompt_logprobs": "score_prompt",
    "logits_processors": "processors",
    "num_speculative_tokens": "draft_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
}
"""Maps transformers' and vLLM's names for generation options to the equivalent keywords of `generate`."""
