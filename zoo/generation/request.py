"""A generation request: one validated prompt and its outputs."""

import math
import operator
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from zoo.errors import ZooError
from zoo.generation.completion import Completion, Logprob
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.output import OutputSettings, SequenceOutput
from zoo.generation.sampling import TokenSelector
from zoo.generation.text import CONTEXT_TOKENS, GuardChain, GuardResult
from zoo.interfaces.constraint import Constraint
from zoo.interfaces.tokenizer import Tokenizer
from zoo.interfaces.tool_parser import ToolParser

Prompt = str | Sequence[int] | Tensor
MAX_PROMPT_CHARACTERS = 2**24


class PromptTooLongError(ZooError):
    """A prompt does not fit the context. The message's first sentence has both lengths, and its second the remedy."""


@dataclass(frozen=True)
class ChatContext:
    """Marks a request as a chat turn: guards have already seen its prompt, and its output starts a new text."""

    guard_result: GuardResult | None = None
    tool_parser: ToolParser | None = None
    allows_parallel_calls: bool = True


class Request:
    """One prompt, tokenized and validated under `config`, with one `SequenceOutput` per sample.

    For an encoder-decoder model, `source_ids` holds the prompt and `prompt_ids` holds the decoder's BOS token.

    Raises:
        ZooError: If the prompt is invalid or too long, or if a sampler or processor rejects its options.
    """

    def __init__(self, config: GenerationConfig, prompt: Prompt, *, chat: ChatContext | None = None) -> None:
        model = config.model
        options = config.options
        self.config = config
        self.error: Exception | None = None
        self._chat = chat
        self._seed = secrets.randbits(63) if options.seed is None else options.seed
        self._guard_result = chat.guard_result if chat else None

        token_ids = self._encode_prompt(prompt) or self._get_bos_ids()
        has_encoder = model.encoder is not None
        self.source_ids = token_ids if has_encoder else []
        self.prompt_ids = self._get_bos_ids() if has_encoder else token_ids

        if options.score_prompt and has_encoder:
            raise ZooError("score_prompt: requires a decoder-only model.")
        if options.score_prompt and options.slide:
            raise ZooError("score_prompt: cannot be combined with slide.")
        self.prompt_logprobs: list[Logprob] = []
        self.prompt_is_scored = not options.score_prompt or len(self.prompt_ids) == 1 or self._guard_result is not None

        context_lengths = [stack.settings["context_length"] for stack in model.variant.stacks.values()]
        self.apply_context_limit(context_lengths[-1], source_context_length=context_lengths[0])

    @property
    def done(self) -> bool:
        """Whether the request has failed or all of its outputs are finished."""
        if self.error is not None:
            return True
        return self.prompt_is_scored and all(output.finish_reason for output in self.outputs)

    def apply_context_limit(self, context_length: int, source_context_length: int | None = None) -> None:
        """Limit the output to what fits in `context_length` tokens, and create `outputs`.

        Raises:
            ZooError: If the prompt does not fit.
        """
        options = self.config.options
        self._check_prompt_length(context_length, source_context_length or context_length)
        requested_count = options.max_new_tokens
        if options.max_total_tokens is not None:
            requested_count = min(requested_count, options.max_total_tokens - len(self.prompt_ids))
        available_count = requested_count if options.slide else context_length - len(self.prompt_ids)
        self.context_length = context_length
        self.max_new_tokens = min(requested_count, available_count)

        # Creating a selector also reports, before any work, the option errors that only a constructor detects.
        processors = self.create_token_selector(0).processors
        constraints = [processor for processor in processors if isinstance(processor, Constraint)]
        self._output_settings = OutputSettings(
            config=self.config,
            context_ids=self._get_detokenizer_context(is_constrained=bool(constraints)),
            max_new_tokens=self.max_new_tokens,
            length_finish_reason="length" if self.max_new_tokens == requested_count else "context",
            constraints=constraints,
            prompt_guard_result=self._guard_result,
            tool_parser=self._chat.tool_parser if self._chat else None,
            allows_parallel_calls=self._chat is None or self._chat.allows_parallel_calls,
        )
        self.outputs = [SequenceOutput(self._output_settings) for _ in range(options.n)]

    def get_completions(self) -> list[Completion]:
        """Return one completion per output of a finished request, or raise the request's error."""
        if self.error:
            raise self.error
        prompt_logprobs = self.prompt_logprobs if self.config.options.score_prompt else None
        return [replace(output.get_completion(), prompt_logprobs=prompt_logprobs) for output in self.outputs]

    def create_token_selector(self, sample_index: int, drafting: bool = False) -> TokenSelector:
        """Return new processors and a new sampler for the output at `sample_index`."""
        seed_key = (self._seed, sample_index)
        return TokenSelector(
            self.config, len(self.prompt_ids), self.max_new_tokens, seed_key, drafting, self.source_ids
        )

    def get_context_window(self, token_ids: list[int]) -> list[int]:
        """Return the suffix of `token_ids` that fits the context.

        The window shifts by a quarter of the context at a time, because each shift invalidates the KV cache.
        """
        stride = max(self.context_length // 4, 1)
        excess_count = max(len(token_ids) - self.context_length, 0)
        return token_ids[math.ceil(excess_count / stride) * stride :]

    def ends_sequence(self, output_ids: list[int]) -> bool:
        """Return whether the last of `output_ids` finishes the output, by EOS token, length or stop string."""
        if output_ids[-1] in self.config.end_tokens or len(output_ids) >= self.max_new_tokens:
            return True
        if not self.config.stop_strings:
            return False
        output = SequenceOutput(self._output_settings)
        for token_id in output_ids:
            output.append_token(token_id)
            if output.finish_reason:
                return True
        return False

    def _encode_prompt(self, prompt: Prompt) -> list[int]:
        """Apply the guards to `prompt`, and return its token ids."""
        tokenizer = self.config.model.tokenizer
        vocab_size = self.config.model.variant["vocab_size"]
        if not isinstance(prompt, str):
            prompt = validate_token_ids(prompt, vocab_size)
        if self.config.guards and self._chat is None:
            guards = GuardChain(self.config.guards)
            filtered_text = guards.filter_text(
                prompt if isinstance(prompt, str) else tokenizer.decode(prompt), last=True
            )
            self._guard_result = guards.guard_result
            if self._guard_result:
                prompt = filtered_text
        if isinstance(prompt, str):
            prompt = validate_token_ids(tokenizer.encode(validate_text(prompt)), vocab_size)
        if not prompt and self._guard_result == "blocked":
            return [0]  # a blocked request never runs, so it needs no BOS token
        return list(prompt)

    def _get_bos_ids(self) -> list[int]:
        model = self.config.model
        if model.tokenizer.start_id is None:
            raise ZooError("the prompt is empty, and this tokenizer has no start token (BOS).")
        return validate_token_ids([model.tokenizer.start_id], model.variant["vocab_size"])

    def _check_prompt_length(self, context_length: int, source_context_length: int) -> None:
        options = self.config.options
        if len(self.source_ids) > source_context_length:
            raise PromptTooLongError(
                f"the prompt has {len(self.source_ids)} tokens, and the context holds {source_context_length}. "
                "Shorten it."
            )
        prompt_length = len(self.prompt_ids)
        if prompt_length > context_length and not options.slide:
            raise PromptTooLongError(
                f"the prompt has {prompt_length} tokens, and the context holds {context_length}. "
                "Shorten it, or set slide (--slide) to drop the oldest tokens."
            )
        if options.max_total_tokens is not None and prompt_length >= options.max_total_tokens:
            raise ZooError(
                f"the prompt has {prompt_length} tokens, and max_total_tokens={options.max_total_tokens} leaves none "
                "for the output. Set max_new_tokens instead."
            )

    def _get_detokenizer_context(self, is_constrained: bool) -> list[int]:
        """Return the tokens to decode before the output. They determine whether its leading space is kept.

        SentencePiece decoders strip the space at the start of a text. A chat answer is a new text, so it has no
        context. A constrained output must keep every byte that the constraint matched, so it always has one.
        """
        tokenizer = self.config.model.tokenizer
        context_ids = [] if self._chat else self.prompt_ids[-CONTEXT_TOKENS:]
        if is_constrained and not tokenizer.decode(context_ids, skip_special=True):
            return _find_ascii_token(tokenizer)
        return context_ids


def _find_ascii_token(tokenizer: Tokenizer) -> list[int]:
    """Return a list with one token whose text is alphanumeric ASCII, or an empty list if there is no such token."""
    for token_id in range(tokenizer.vocab_size):
        text = tokenizer.decode([token_id], skip_special=True)
        if text.isascii() and text.isalnum():
            return [token_id]
    return []


def validate_text(text: str) -> str:
    """Return `text`, or raise `ZooError` if it is too long or contains a lone surrogate."""
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ZooError(f"a prompt may have at most {MAX_PROMPT_CHARACTERS:,} characters, got {len(text):,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ZooError(f"the prompt is not valid Unicode, at character {error.start}.") from None
    return text


def validate_token_ids(prompt: Prompt, vocab_size: int) -> list[int]:
    """Return `prompt` as a list of ints, or raise `ZooError` unless it is a sequence of ids below `vocab_size`."""
    try:
        token_ids = [operator.index(token_id) for token_id in prompt]  # type: ignore[arg-type]
    except TypeError:
        raise ZooError("a prompt is a string or a list of ids. For several prompts, use generate_batch.") from None
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise ZooError(f"the prompt has the id {token_id}, and the model's vocab_size is {vocab_size}.")
    return token_ids
