"""Finds the tokens of each answer in a chat, and the tokens that precede it at inference, for any chat template.

A template may render an answer differently once later messages follow it, so the answers cannot be located in one
rendering of the whole chat. Instead, an answer's prompt is the rendering of the messages before it, and its tokens are
what the template adds for it as the last message, up to the end-of-turn marker.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from zoo.data.records import Conversation
from zoo.errors import ZooError, add_error_context
from zoo.generation.chat_messages import Message
from zoo.generation.chat_template import TAG_PATTERN, ChatTemplate, MessagePreparer
from zoo.generation.prefix import compute_common_prefix_length
from zoo.interfaces.tokenizer import Tokenizer

PLACEHOLDER = "Zq7placeholder7qZ"  # message content that shows where a template puts content
PLACEHOLDER_ANSWER = {"role": "assistant", "content": PLACEHOLDER}
LEADING_TAGS = re.compile(rf"\s*(?:{TAG_PATTERN.pattern})+")
BOUNDARY_TOKEN_COUNT = 8  # tokens decoded to check that text is unchanged by a split


@dataclass(frozen=True)
class Turn:
    """An answer's token ids, and the context ids that come before them."""

    context_ids: list[int]
    answer_ids: list[int]


@dataclass(frozen=True)
class EndOfTurn:
    """What a template writes after the content of an answer."""

    marker: str
    """The text that the model must generate to end its turn. If it is empty, the tokenizer's EOS token is used."""

    trailer: str
    """The text after the marker, such as a newline, which the model never generates."""


class ConversationEncoder:
    """Encodes the answers of one conversation.

    Args:
        tokenizer: A tokenizer that has a chat template.
        conversation: The messages, tools and template variables.
        eos_ids: The ids that stop generation. The first ends an answer if the template has no end-of-turn marker.
        end_of_turn: The `end_of_turn` of an earlier encoder for this tokenizer, which saves finding it again.
        prepare_messages: Adapts the messages to the template, as at inference.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        conversation: Conversation,
        eos_ids: Sequence[int],
        end_of_turn: EndOfTurn | None = None,
        prepare_messages: MessagePreparer | None = None,
    ) -> None:
        template_kwargs = conversation.template_kwargs
        if any("reasoning_content" in message for message in conversation.messages):
            template_kwargs = {"enable_thinking": True} | template_kwargs
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.template = ChatTemplate(
            tokenizer, tools=conversation.tools, template_kwargs=template_kwargs, prepare_messages=prepare_messages
        )
        self.messages = self.template.escape_messages(conversation.messages)
        self.answer_indices = replace(conversation, messages=self.messages).answer_indices
        self.end_of_turn = end_of_turn or self._find_end_of_turn()

    def encode_examples(self) -> list[list[Turn]]:
        """Return the examples that together hold every answer once. An example is the concatenation of its turns.

        There is one example unless the template rewrites history. A new one starts at each answer whose prompt does
        not continue the tokens so far.
        """
        try:
            turns = self._encode_incrementally()
        except ZooError:  # the template may reject an excerpt of a chat that it accepts whole
            turns = None
        if turns is not None:
            return [turns]
        examples: list[list[Turn]] = []
        example_ids: list[int] = []
        for previous_index, answer_index in pairwise([0, *self.answer_indices]):
            turn = self._encode_turn(range(answer_index + 1), previous_index)
            if example_ids and _starts_with(turn.context_ids, example_ids):
                examples[-1].append(Turn(turn.context_ids[len(example_ids) :], turn.answer_ids))
            else:
                examples.append([turn])
            example_ids = turn.context_ids + turn.answer_ids
        return examples

    def encode_last_answer(self, keep_trailer: bool = False) -> Turn:
        """Return the last answer with its whole prompt, and optionally with the text after its end-of-turn marker."""
        return self._encode_turn(range(self.answer_indices[-1] + 1), 0, keep_trailer)

    def _encode_incrementally(self) -> list[Turn] | None:
        """Return the turns of one example in linear time, or None if the template does not simply append messages.

        Each turn comes from a short excerpt of the chat. The result is then checked against one full rendering.
        """
        turns = [self._encode_turn(range(self.answer_indices[0] + 1), 0)]
        system_indices = [0] if self.messages[0]["role"] == "system" else []
        for previous_index, answer_index in pairwise(self.answer_indices):
            user_indices = (index for index in range(previous_index, -1, -1) if self.messages[index]["role"] == "user")
            excerpt_start = [*system_indices, next(user_indices, previous_index - 1)]
            previous_turn = self._encode_turn([*excerpt_start, previous_index], previous_index)
            turn = self._encode_turn([*excerpt_start, *range(previous_index, answer_index + 1)], previous_index)
            previous_ids = previous_turn.context_ids + previous_turn.answer_ids
            if not _starts_with(turn.context_ids, previous_ids):
                return None
            turns.append(Turn(turn.context_ids[len(previous_ids) :], turn.answer_ids))
        if len(turns) == 1:
            return turns
        last_index = self.answer_indices[-1]
        last_turn = self._encode_turn(range(last_index + 1), last_index)
        token_ids = [token_id for turn in turns for token_id in turn.context_ids + turn.answer_ids]
        return turns if token_ids == last_turn.context_ids + last_turn.answer_ids else None

    def _encode_turn(
        self, message_indices: Sequence[int], first_unchecked_index: int, keep_trailer: bool = False
    ) -> Turn:
        """Return the last of the messages at `message_indices` as an answer, with the others as its prompt.

        Raises:
            ZooError: If the template leaves out part of a message from `first_unchecked_index` on.
        """
        *history, answer = (self.messages[index] for index in message_indices)
        prompt_text = self.template.render_messages(history, add_generation_prompt=True)
        for history_index, message_index in enumerate(message_indices[:-1]):
            if message_index >= first_unchecked_index:
                with add_error_context(f"message {message_index + 1}"):
                    self._check_context_is_rendered(history, history_index, prompt_text)

        full_text = self.template.render_messages([*history, answer], add_generation_prompt=False)
        answer_offset = len(prompt_text)
        if not full_text.startswith(prompt_text):
            placeholder_prefix, _ = self._render_around_answer(history)
            answer_offset = compute_common_prefix_length(placeholder_prefix, full_text)
        answer_text = full_text[answer_offset:]
        if not (keep_trailer and self.end_of_turn.marker):
            answer_text = answer_text.removesuffix(self.end_of_turn.trailer)
        with add_error_context(f"message {message_indices[-1] + 1}"):
            _check_answer_is_rendered(answer, answer_text)
        turn = self._tokenize_turn(prompt_text, answer_text)
        if not turn.context_ids:
            raise ZooError("the model's chat template renders an empty prompt.")
        if self.end_of_turn.marker:
            return turn
        return Turn(turn.context_ids, [*turn.answer_ids, *self.eos_ids[:1]])

    def _tokenize_turn(self, prompt_text: str, answer_text: str) -> Turn:
        prompt_ids = self.template.encode(prompt_text)
        joint_ids = self.template.encode(prompt_text + answer_text)
        shared_length = compute_common_prefix_length(prompt_ids, joint_ids)
        if shared_length < len(prompt_ids):
            # A token spans the boundary. At inference the prompt's ids are fixed, so the answer starts a new token.
            answer_ids = self.template.encode(answer_text)
            start_index = max(shared_length - BOUNDARY_TOKEN_COUNT, 0)
            separate_text = self.tokenizer.decode(prompt_ids[start_index:] + answer_ids)
            if separate_text == self.tokenizer.decode(joint_ids[start_index:]):
                return Turn(prompt_ids, answer_ids)
        return Turn(joint_ids[:shared_length], joint_ids[shared_length:])

    def _render_around_answer(self, history: Sequence[Message], *following_messages: Message) -> tuple[str, str]:
        """Return the text before and after the content of a plain answer that follows `history`."""
        text = self.template.render_messages(
            [*history, PLACEHOLDER_ANSWER, *following_messages], add_generation_prompt=False
        )
        prefix, placeholder, suffix = text.rpartition(PLACEHOLDER)
        if not placeholder:
            raise ZooError("the model's chat template does not render the assistant's messages.")
        return prefix, suffix

    def _find_end_of_turn(self) -> EndOfTurn:
        history = self.messages[: self.answer_indices[0]]
        _, final_suffix = self._render_around_answer(history)
        _, continued_suffix = self._render_around_answer(history, {"role": "user", "content": "?"})
        # The rest of `final_suffix` ends the whole chat, not the turn.
        shared_suffix = final_suffix[: compute_common_prefix_length(final_suffix, continued_suffix)]
        eos_texts = [self.tokenizer.decode([eos_id]) for eos_id in self.eos_ids]
        marker = _select_marker(final_suffix, shared_suffix, self.template.special_token_pattern, eos_texts)
        return EndOfTurn(marker, final_suffix[len(marker) :])

    def _check_context_is_rendered(self, history: Sequence[Message], index: int, prompt_text: str) -> None:
        message = history[index]
        if message["role"] == "assistant" or message["content"].strip() in prompt_text:
            return
        # The template may only have edited the content, for example by quoting it.
        probe_messages = [*history[:index], message | {"content": PLACEHOLDER}, *history[index + 1 :]]
        if PLACEHOLDER not in self.template.render_messages(probe_messages, add_generation_prompt=True):
            raise ZooError(f'the model\'s chat template drops messages with the role "{message["role"]}".')


def _select_marker(
    final_suffix: str, shared_suffix: str, special_token_pattern: re.Pattern[str], eos_texts: Collection[str]
) -> str:
    """Return the start of `final_suffix` that ends a turn: up to a special token, a tag, or other visible text."""
    if match := special_token_pattern.search(final_suffix):
        while match[0] not in eos_texts and (adjacent := special_token_pattern.match(shared_suffix, match.end())):
            match = adjacent
        return final_suffix[: match.end()]
    if match := LEADING_TAGS.match(final_suffix):
        return match[0]
    if visible_suffix := shared_suffix.rstrip():
        return visible_suffix
    return next((eos_text for eos_text in eos_texts if final_suffix.startswith(eos_text)), "")


def _check_answer_is_rendered(answer: Message, answer_text: str) -> None:
    """Raise `ZooError` if the model would be trained on only a part of `answer`."""
    for key in ("content", "reasoning_content"):
        text = answer.get(key, "").strip()
        if text in answer_text:
            continue
        # A template may change whitespace and tags, and the generation prompt may hold the answer's opening tag.
        words = set(re.findall(r"\w+", TAG_PATTERN.sub(" ", text)))
        if not all(word in answer_text for word in words):
            raise ZooError(f"the model's chat template does not render all of this answer's \"{key}\".")
    call_counts = Counter(tool_call["function"]["name"] for tool_call in answer.get("tool_calls", ()))
    for name, call_count in call_counts.items():
        if answer_text.count(name) < call_count:
            raise ZooError(f"the model's chat template does not render every call of {name} in this answer.")


def _starts_with(token_ids: list[int], prefix_ids: list[int]) -> bool:
    return token_ids[: len(prefix_ids)] == prefix_ids
