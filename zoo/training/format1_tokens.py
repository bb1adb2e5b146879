"""Tells whether a run that gpt-zoo 0.1.0 started would now train on other tokens, and so cannot be resumed."""

import numpy as np

from zoo.data.examples import LOSS_MASKED, TOKEN_ID_MASK, ExampleEncoder, Tokens, add_flag, compute_input_length
from zoo.data.records import Conversation, Pair, Record
from zoo.data.summary import DatasetSummary
from zoo.generation.chat_template import encode_chat
from zoo.generation.prefix import compute_common_prefix_length
from zoo.interfaces.tokenizer import Tokenizer

NEWLY_READ_COLUMNS = ("system", "input", "context", "history", "tools", "functions", "chat_template_kwargs")


def describe_token_change(summary: DatasetSummary, encoder: ExampleEncoder, block_size: int) -> str | None:
    """Return the reason why version 0.1.0 made other examples of this dataset, or None if it made the same."""
    if summary.dataset_format == "custom":
        return "the trainer now encodes the rows itself"
    if summary.dataset_format == "text":
        return None
    if summary.unanswered_count:
        return "rows with a blank completion are now skipped"
    for document in summary.iterate_documents():
        assert document.record is not None
        if column := next(filter(document.row.has_value, NEWLY_READ_COLUMNS), None):
            return f'the column "{column}" is no longer ignored'
        if reason := _describe_record_change(document.record, encoder, block_size):
            return reason
    return None


def _describe_record_change(record: Record, encoder: ExampleEncoder, block_size: int) -> str | None:
    if isinstance(record, Pair) and encoder.applies_chat_template:
        return "prompt/completion rows now go through the chat template, unless you pass --no-chat-template"
    examples = [encoder.build_tokens(turns) for turns in encoder.encode_examples(record)]
    if any(compute_input_length(tokens) > block_size for tokens in examples):
        return "rows longer than block_size are now skipped instead of truncated"
    if isinstance(record, Conversation):
        format1_tokens = _encode_format1_chat(encoder.tokenizer, record)
        if len(examples) > 1 or not np.array_equal(examples[0], format1_tokens):
            return "the loss mask of a chat now covers each answer and its end-of-turn token, and nothing else"
    return None


def _encode_format1_chat(tokenizer: Tokenizer, conversation: Conversation) -> Tokens:
    """Return the tokens that version 0.1.0 trained on, up to the last one that it scored."""
    messages = conversation.messages
    token_ids = encode_chat(tokenizer, messages, add_generation_prompt=False)
    tokens = add_flag(token_ids, LOSS_MASKED)
    end_index = 0
    for index in range(1, len(messages)):
        if messages[index]["role"] == "assistant":
            start_index = compute_common_prefix_length(encode_chat(tokenizer, messages[:index]), token_ids)
            answered_ids = encode_chat(tokenizer, messages[: index + 1], add_generation_prompt=False)
            end_index = compute_common_prefix_length(answered_ids, token_ids)
            tokens[start_index:end_index] &= TOKEN_ID_MASK
    return tokens[:end_index]
