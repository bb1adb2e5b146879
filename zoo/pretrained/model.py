"""`zoo.Model`: a transformer with methods to generate, chat, trace and save."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from zoo.checkpoint.load_plan import LoadReport
from zoo.config.generation_keywords import CommonGenerationOptions, GenerationOptions
from zoo.model.transformer import Transformer
lazy from zoo.checkpoint.writer import save
lazy from zoo.generation.chat import Chat, Messages
lazy from zoo.generation.chat_config import CommonChatOptions
lazy from zoo.generation.completion import Completion
lazy from zoo.generation.engine import Engine, Stream
lazy from zoo.generation.request import Prompt
lazy from zoo.inspection.diagram import render_diagram
lazy from zoo.inspection.tracing import Trace, trace


class Model(Transformer):
    """The `nn.Module` that `zoo.load` and `zoo.build` return."""

    load_report: LoadReport | None = None
    """Which tensors came from the checkpoint, and which were initialized or dropped."""

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt = "", *, n: Literal[1] | None = None, **options: Unpack[CommonGenerationOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompt = "", *, n: int, **options: Unpack[CommonGenerationOptions]
    ) -> list[Completion]: ...
    def generate(self, prompt: Prompt = "", **options: Any) -> Completion | list[Completion]:
        """Generate a continuation of `prompt`, which is a string or a sequence of token ids.

        Args:
            prompt: The text to continue, or the encoder's input. If it is empty, generation starts from BOS.
            **options: The keywords of `zoo.GenerationOptions`, and those that plugins add.

        Returns:
            The completion, or a list of completions if `n` is greater than 1.

        Raises:
            ZooError: If the prompt or an option is invalid. The model has not run in that case.
        """
        return _unwrap_completions(self.generate_batch([prompt], **options), options.get("n"))

    def generate_batch(
        self, prompts: Iterable[Prompt], batch_size: int = 16, **options: Unpack[GenerationOptions]
    ) -> list[Completion]:
        """Return `n` completions per prompt, in the order of `prompts`. At most `batch_size` sequences run at once."""
        runs_no_caller_code = isinstance(prompts, list | tuple)  # an iterator could change the model between steps
        results = Engine(self, batch_size, frozen_model=runs_no_caller_code).complete_prompts(prompts, **options)
        return [completion for completions in results for completion in completions]

    def stream(self, prompt: Prompt = "", **options: Unpack[GenerationOptions]) -> Stream:
        """Return an iterator over the text of the continuation, which is generated as the iterator advances."""
        return Engine(self, prefix_caching=False).stream(prompt, **options)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: Messages, *, n: Literal[1] | None = None, **options: Unpack[CommonChatOptions]
    ) -> Completion: ...
    @overload
    def chat(self, messages: Messages, *, n: int, **options: Unpack[CommonChatOptions]) -> list[Completion]: ...
    def chat(self, messages: Messages, **options: Any) -> Completion | list[Completion]:
        """Generate the assistant's answer to `messages`, rendered with the model's chat template.

        Args:
            messages: A list of `{"role": ..., "content": ...}` in OpenAI's format, or one user message as a string.
            **options: The keywords of `generate`, and `tools`, `tool_choice`, `parallel_tool_calls`,
                `chat_template_kwargs` and `tool_parser`.

        Returns:
            The answer with its `reasoning` and `tool_calls`, or a list of answers if `n` is greater than 1.

        Raises:
            ZooError: If the model has no chat template, or a message or an option is invalid.
        """
        return _unwrap_completions(
            Chat(self, frozen_model=True, **options).generate_answers(messages), options.get("n")
        )

    def trace(self, text: Prompt, top: int = 5, *, target: Prompt = "") -> Trace:
        """Run one forward pass, and return each layer's residual stream, attention weights and `top` predictions.

        For an encoder-decoder model, `text` is the encoder's input and `target` is the decoder's.
        """
        return trace(self, text, top, target=target)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to the directory `folder`, which `zoo.load` opens without a network or a registry file."""
        save(self, folder, overwrite=overwrite)

    def _repr_html_(self) -> str:
        return render_diagram(self)


def _unwrap_completions(completions: list[Completion], requested_count: int | None) -> Completion | list[Completion]:
    """Return the only completion, or the list if the call or the variant asked for several."""
    if len(completions) > 1 or (requested_count or 1) > 1:
        return completions
    return completions[0]
