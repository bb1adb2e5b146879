"""`zoo.Chat`: a conversation with a history, whose KV cache is reused between turns."""

from bisect import bisect_left
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Unpack

from zoo.errors import ZooError
from zoo.generation.chat_config import ChatConfig, ChatOptions
from zoo.generation.chat_messages import Message, validate_messages
from zoo.generation.completion import Completion
from zoo.generation.engine import Engine
from zoo.generation.request import Request
from zoo.generation.response_parser import Delta
from zoo.model.transformer import Transformer

Messages = str | Sequence[Mapping[str, Any]]


class Chat:
    """A conversation with `model`. If the history outgrows the context, its oldest turns are left out of the prompt.

    Args:
        model: A model with a chat template.
        system: The system message.
        frozen_model: Promises that no code changes the model between turns, as for `zoo.Engine`.
        **options: The keywords of `model.chat`, for every turn.

    Attributes:
        messages: The history.
        completion: The most recent answer.
        dropped_message_count: How many of the oldest messages the most recent prompt left out.
    """

    def __init__(
        self,
        model: Transformer,
        system: str | None = None,
        *,
        frozen_model: bool = False,
        **options: Unpack[ChatOptions],
    ) -> None:
        self.config = ChatConfig(model, options)
        self.messages: list[Message] = validate_messages([{"role": "system", "content": system}]) if system else []
        self.completion: Completion | None = None
        self.dropped_message_count = 0
        self._frozen_model = frozen_model
        self._engine = self._create_engine()

    def say(self, text: Messages) -> Completion:
        """Send a user message, or a list of messages such as tool results, and return the answer.

        Both are appended to `messages`, unless a guard blocks the turn or it fails.
        """
        for _ in self.stream_deltas(text):
            pass
        assert self.completion is not None
        return self.completion

    def stream(self, text: Messages) -> Generator[str]:
        """Like `say`, but yield the answer's content as it is generated. `completion` then has the whole answer."""
        with closing(self.stream_deltas(text)) as deltas:
            for delta in deltas:
                if delta.content:
                    yield delta.content

    def stream_deltas(self, text: Messages) -> Generator[Delta]:
        """Like `stream`, but yield objects that have `content`, `reasoning` or a `tool_call`.

        If the generator is closed early, the partial answer is appended to `messages`.
        """
        if self.config.generation.options.n > 1:
            raise ZooError("n: a Chat keeps one answer per turn. Use model.chat for several.")
        new_messages = validate_messages(text)
        request = self._engine.add_request(self.create_request(new_messages))
        output = request.outputs[0]
        delta_count = 0
        try:
            while not request.done or delta_count < len(output.deltas):
                if delta_count < len(output.deltas):
                    delta_count += 1
                    yield output.deltas[delta_count - 1]
                else:
                    self._engine.step()
        except KeyboardInterrupt:
            self._engine = self._create_engine()  # an interrupted forward pass leaves the KV cache inconsistent
            raise
        finally:
            self._engine.cancel(request)
            self.completion = request.get_completions()[0]
            if self.completion.finish_reason != "blocked":
                self.messages += [*new_messages, self.completion.to_message()]

    def generate_answers(self, messages: Messages) -> list[Completion]:
        """Return `n` answers to the history followed by `messages`, without changing the history."""
        return self._engine.finish(self._engine.add_request(self.create_request(messages)))

    def create_request(self, messages: Messages) -> Request:
        """Return the request for the answer to the history followed by `messages`."""
        history, _ = self.config.apply_guards(self.messages)
        new_messages, guard_result = self.config.apply_guards(validate_messages(messages))
        return self.config.create_request(self._encode_truncated([*history, *new_messages]), guard_result)

    def _create_engine(self) -> Engine:
        return Engine(self.config.model, frozen_model=self._frozen_model)

    def _encode_truncated(self, messages: list[Message]) -> list[int]:
        """Encode `messages` without as many of the oldest turns as the answer needs. Leading system messages stay."""
        context_length = self.config.model.variant["context_length"]
        max_prompt_length = context_length - min(self.config.generation.options.max_new_tokens, context_length // 2)
        roles = [message["role"] for message in messages]
        system_count = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
        turn_starts = [
            system_count,
            *(index for index in range(system_count + 1, len(roles)) if roles[index] == "user"),
        ]

        def encode_from(start: int) -> list[int]:
            return self.config.encode_messages(messages[:system_count] + messages[start:])

        start = system_count
        prompt_ids = encode_from(start)
        if len(prompt_ids) > max_prompt_length:
            turn_index = bisect_left(
                turn_starts,
                True,
                hi=len(turn_starts) - 1,
                key=lambda index: len(encode_from(index)) <= max_prompt_length,
            )
            start = turn_starts[turn_index]
            prompt_ids = encode_from(start)
        self.dropped_message_count = start - system_count
        return prompt_ids
