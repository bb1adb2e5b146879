"""Encodes conversations and prompt/completion pairs as token ids with a loss mask."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zoo.data.chat_encoding import ConversationEncoder, EndOfTurn, Turn
from zoo.data.records import Conversation, Pair, Record
from zoo.errors import ZooError
from zoo.generation.chat_template import MessagePreparer
from zoo.generation.prefix import compute_common_prefix_length
from zoo.generation.request import validate_text
from zoo.generation.tool_calling import find_tool_parser
from zoo.interfaces.tokenizer import Tokenizer
from zoo.pretrained.model import Model

Tokens = NDArray[np.uint32]
"""Token ids in the low 24 bits, and these flags in the high bits."""

TOKEN_ID_MASK = np.uint32(2**24 - 1)
DOCUMENT_START = np.uint32(1 << 31)
LOSS_MASKED = np.uint32(1 << 30)
ENCODER_INPUT = np.uint32(1 << 29)


class ExampleEncoder:
    """Encodes records in the same way for training and evaluation.

    Args:
        tokenizer: The model's tokenizer.
        use_chat_template: Whether a pair goes through the tokenizer's chat template, if it has one.
        has_encoder: Whether the model is an encoder-decoder, whose encoder takes the prompt.
        stop_token_ids: The ids that stop generation, besides the tokenizer's EOS ids.
        prepare_messages: Adapts messages to the chat template, as the model's tool parser does at inference.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        use_chat_template: bool = True,
        has_encoder: bool = False,
        stop_token_ids: Sequence[int] = (),
        prepare_messages: MessagePreparer | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.has_encoder = has_encoder
        self.prepare_messages = prepare_messages
        self.applies_chat_template = use_chat_template and not has_encoder and tokenizer.chat_template is not None
        self.eos_ids = list(dict.fromkeys([*get_eos_ids(tokenizer), *tokenizer.end_ids, *stop_token_ids]))
        self.end_of_turn: EndOfTurn | None = None
        """The chat template's end of turn, once a conversation has been encoded."""

    @classmethod
    def from_model(cls, model: Model, use_chat_template: bool = True) -> ExampleEncoder:
        """Return the encoder that renders conversations as `model.chat` does."""
        chat_template = model.tokenizer.chat_template
        parser_config = find_tool_parser(model.registry, chat_template) if chat_template else None
        return cls(
            model.tokenizer,
            use_chat_template=use_chat_template,
            has_encoder=model.encoder is not None,
            stop_token_ids=model.variant.generation.get("stop_tokens") or (),
            prepare_messages=parser_config.cls.prepare_messages if parser_config else None,
        )

    def encode_examples(self, record: Record) -> list[list[Turn]]:
        """Return the examples of `record`, each a list of turns. Only a conversation can have more than one of either.

        Raises:
            ZooError: If the model has no chat template for a conversation, or the template cannot render it.
        """
        if isinstance(record, Pair) and not self.applies_chat_template:
            return [[self._encode_pair(record)]]
        return self._create_conversation_encoder(record).encode_examples()

    def encode_last_answer(self, record: Record, *, keep_trailer: bool = False) -> Turn:
        """Return the ids of the last answer of `record`, with its end-of-turn token, and of its whole prompt.

        With `keep_trailer`, the answer includes what the chat template writes after that token, such as a newline.
        """
        if isinstance(record, Pair) and not self.applies_chat_template:
            return self._encode_pair(record)
        return self._create_conversation_encoder(record).encode_last_answer(keep_trailer)

    def build_tokens(self, turns: Sequence[Turn]) -> Tokens:
        """Return an example as flagged tokens, in which only the answers are scored."""
        segments = []
        for turn in turns:
            if self.has_encoder:
                segments.append(add_flag(turn.context_ids, ENCODER_INPUT))
                segments.append(add_flag([self.tokenizer.start_id or 0], LOSS_MASKED))
            else:
                segments.append(add_flag(turn.context_ids, LOSS_MASKED))
            segments.append(add_flag(turn.answer_ids))
        return np.concatenate(segments)

    def _create_conversation_encoder(self, record: Record) -> ConversationEncoder:
        if self.has_encoder:
            raise ZooError("an encoder-decoder model takes source and target, not a conversation.")
        if self.tokenizer.chat_template is None:
            raise ZooError("the row is a conversation, and the model has no chat template.")
        if not self.applies_chat_template:
            raise ZooError("the row is a conversation, which requires the chat template. Remove --no-chat-template.")
        conversation = record if isinstance(record, Conversation) else record.build_conversation()
        encoder = ConversationEncoder(
            self.tokenizer, conversation, self.eos_ids, self.end_of_turn, self.prepare_messages
        )
        self.end_of_turn = encoder.end_of_turn
        return encoder

    def _encode_pair(self, pair: Pair) -> Turn:
        prompt = validate_text(pair.raw_prompt)
        completion = validate_text(pair.completion)
        eos_ids = self.eos_ids[:1]
        if not self.has_encoder:
            context_ids, completion_ids = encode_context_continuation(self.tokenizer, prompt, completion)
            return Turn(context_ids, completion_ids + eos_ids)
        target_ids = self.tokenizer.encode(completion)
        if target_ids[-1:] != eos_ids:
            target_ids += eos_ids
        return Turn(self.tokenizer.encode(prompt) or [self.tokenizer.start_id or 0], target_ids)


def add_flag(token_ids: Sequence[int], flag: np.uint32 | int = 0) -> Tokens:
    """Return `token_ids` as an array in which each has `flag` set."""
    return np.array(token_ids, np.uint32) | np.uint32(flag)


def compute_input_length(tokens: Tokens) -> int:
    """Return the number of positions that an example takes: in the decoder, or in the encoder if that is more."""
    source_length = int(np.count_nonzero(tokens & ENCODER_INPUT))
    return max(source_length, len(tokens) - source_length - 1)


def get_bos_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the BOS token that the tokenizer puts before every text, as a list that may be empty."""
    first_ids = tokenizer.encode("")[:1]
    return [token_id for token_id in first_ids if token_id not in tokenizer.end_ids or token_id == tokenizer.start_id]


def get_eos_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the token that ends a completion, as a list that may be empty. Without an EOS token, it is BOS."""
    if tokenizer.end_ids:
        return [tokenizer.end_ids[0]]
    return [] if tokenizer.start_id is None else [tokenizer.start_id]


def encode_context_continuation(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Return the ids of `context`, with BOS, and of `continuation`, from tokenizing both as one text.

    A token that spans the boundary belongs to the continuation.

    Raises:
        ZooError: If `context` is empty and the tokenizer has no BOS token.
    """
    joint_ids = tokenizer.encode_piece(context + continuation)
    boundary_index = compute_common_prefix_length(tokenizer.encode_piece(context), joint_ids)
    context_ids = get_bos_ids(tokenizer) + joint_ids[:boundary_index]
    if not context_ids:
        if tokenizer.start_id is None:
            raise ZooError("the context is empty, and the tokenizer has no BOS token to start from.")
        context_ids = [tokenizer.start_id]
    return context_ids, joint_ids[boundary_index:]
