"""Detects the dataset format of a row, and converts the row to a conversation or a prompt and its completion."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from zoo.data.conversations import convert_messages, is_trained_answer
from zoo.data.rows import CONVERSATION_COLUMNS, Row
from zoo.errors import ZooError, format_truncated_list
from zoo.generation.chat_messages import Message, Tool, validate_tools

CHAT_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")
PROMPT_COLUMNS = ("input", "context", "history", *CHAT_COLUMNS)


@dataclass(frozen=True)
class DatasetFormat:
    """A set of columns that makes a training example."""

    name: str
    required_columns: tuple[str, ...]
    optional_columns: tuple[str, ...] = ()


TEXT_FORMAT = DatasetFormat("text", ("text",))
PREFERENCE_FORMAT = DatasetFormat("preference", ("chosen", "rejected"), ("prompt", *PROMPT_COLUMNS))
DATASET_FORMATS = (
    TEXT_FORMAT,
    *(DatasetFormat("messages", (column,), CHAT_COLUMNS) for column in CONVERSATION_COLUMNS),
    DatasetFormat("prompt/completion", ("prompt", "completion"), PROMPT_COLUMNS),
    DatasetFormat("source/target", ("source", "target"), PROMPT_COLUMNS),
    DatasetFormat("Alpaca", ("instruction", "output"), PROMPT_COLUMNS),
    DatasetFormat("Alpaca", ("instruction", "response"), PROMPT_COLUMNS),
    PREFERENCE_FORMAT,
)


@dataclass(frozen=True)
class Conversation:
    """A chat to train on or to evaluate."""

    messages: list[Message]
    """The messages, in OpenAI's format."""

    tools: list[Tool] | None = None
    """The tools that the assistant may call."""

    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Additional variables for the chat template."""

    @property
    def answer_indices(self) -> list[int]:
        """The indices of the messages to score. An assistant's greeting at index 0 has no prompt, so it is context."""
        return [index for index, message in enumerate(self.messages) if index and is_trained_answer(message)]

    def map_texts(self, transform: Callable[[str], str]) -> Conversation:
        """Return a copy with `transform` applied to the content of each message."""
        messages = [message | {"content": transform(message["content"])} for message in self.messages]
        return replace(self, messages=messages)


@dataclass(frozen=True)
class Pair:
    """A prompt and its completion. On a model with a chat template, they are a conversation of one turn."""

    prompt: str
    """The context, which is not scored."""

    completion: str
    """The text to train on or to score."""

    system: str = ""
    """A system message, or an empty string."""

    is_instruction: bool = False
    """Whether the prompt is a request, which needs a chat template, and not the start of a text."""

    @property
    def raw_prompt(self) -> str:
        """The text before the completion when no chat template is applied."""
        return f"{self.system}\n\n{self.prompt}" if self.system else self.prompt

    @property
    def is_unanswered(self) -> bool:
        """Whether the completion is blank, as an empty cell is. Training and evaluation skip such a row."""
        return not self.completion.strip()

    def build_conversation(self) -> Conversation:
        """Return the pair as messages."""
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": self.prompt})
        messages.append({"role": "assistant", "content": self.completion})
        return Conversation(messages)

    def map_texts(self, transform: Callable[[str], str]) -> Pair:
        """Return a copy with `transform` applied to each text."""
        prompt, completion, system = map(transform, (self.prompt, self.completion, self.system))
        return replace(self, prompt=prompt, completion=completion, system=system)


type Record = Conversation | Pair


def list_matching_formats(row: Row) -> list[DatasetFormat]:
    """Return the formats whose required columns `row` has. The columns that the user selected take precedence."""
    if row.file is not None:
        return [TEXT_FORMAT]
    formats = [candidate for candidate in DATASET_FORMATS if row.fields.keys() >= set(candidate.required_columns)]
    selected_formats = [candidate for candidate in formats if row.selected_columns & set(candidate.required_columns)]
    return selected_formats or formats


def detect_format(row: Row) -> DatasetFormat:
    """Return the format of `row`.

    Raises:
        ZooError: If its columns match no format, or more than one.
    """
    formats = list_matching_formats(row)
    if not formats:
        raise ZooError(
            f"{row.location}: the columns {format_truncated_list(row.fields, 8) or '(none)'} match no dataset format. "
            "Expected text, messages, prompt and completion, instruction and output, source and target, or chosen and "
            "rejected. Name the text column with --column COLUMN, or map two with --column prompt=COLUMN "
            "--column completion=COLUMN."
        )
    if len(formats) > 1:
        column_sets = "; ".join(" and ".join(candidate.required_columns) for candidate in formats)
        flags = " or ".join(f"--column {_format_column_selector(candidate)}" for candidate in formats)
        raise ZooError(f"{row.location}: the columns match several formats ({column_sets}). Choose with {flags}.")
    return formats[0]


def parse_record(row: Row) -> Record | None:
    """Return the conversation or pair in `row`, or None if it is plain text. A preference row gives its chosen answer.

    Raises:
        ZooError: If the row has no single format, or is malformed.
    """
    dataset_format = detect_format(row)
    if dataset_format is TEXT_FORMAT:
        return None
    if dataset_format is PREFERENCE_FORMAT:
        return parse_preference(row)[0]
    if dataset_format.name == "messages":
        return _build_conversation(row, row.get_json(dataset_format.required_columns[0], list))
    prompt_column, completion_column = dataset_format.required_columns
    record = _parse_completion(row, prompt_column, completion_column)
    if isinstance(record, Pair) and dataset_format.name == "Alpaca":
        return replace(record, is_instruction=True)
    return record


def parse_preference(row: Row) -> tuple[Record, Record]:
    """Return the chosen and the rejected answer of a preference row, each with the prompt.

    Without a `prompt` column, the prompt is the common prefix of `chosen` and `rejected`.
    """
    if row.has_value("prompt"):
        return _parse_completion(row, "prompt", "chosen"), _parse_completion(row, "prompt", "rejected")
    chosen, rejected = (_get_text_or_messages(row, column) for column in ("chosen", "rejected"))
    prompt_length = 0
    while prompt_length < min(len(chosen), len(rejected)) - 1 and chosen[prompt_length] == rejected[prompt_length]:
        prompt_length += 1
    if isinstance(chosen, str):
        prompt_length = chosen.rfind(" ", 0, prompt_length)  # a token includes the space before it
    if prompt_length < 1:
        raise ZooError(f'{row.location}: there is no "prompt", and "chosen" and "rejected" do not start with one.')
    fields = {"prompt": chosen[:prompt_length], "chosen": chosen[prompt_length:], "rejected": rejected[prompt_length:]}
    return parse_preference(replace(row, fields={**row.fields, **fields}))


def _format_column_selector(dataset_format: DatasetFormat) -> str:
    column = dataset_format.required_columns[0]
    return column if len(dataset_format.required_columns) == 1 else f"{column}={column}"


def _get_text_or_messages(row: Row, column: str) -> str | list[Any]:
    value = row.get(column, str | list)
    holds_json_messages = isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"'))
    return row.get_json(column, list) if holds_json_messages else value


def _parse_completion(row: Row, prompt_column: str, completion_column: str) -> Record:
    """Return the record for a prompt and a completion, each of which is a text or a list of messages."""
    prompt = _get_text_or_messages(row, prompt_column)
    is_null = row.fields.get(completion_column, "") is None  # an empty cell in a DataFrame
    completion = "" if is_null else _get_text_or_messages(row, completion_column)
    input_texts = [row.get(column) for column in ("input", "context") if row.has_value(column)]
    if isinstance(prompt, str):
        prompt = "\n\n".join(filter(None, [prompt, *input_texts]))
    elif input_texts:
        raise ZooError(f'{row.location}: "input" or "context" requires "{prompt_column}" to be text, not messages.')
    has_chat_columns = any(row.has_value(name) for name in ("history", "tools", "functions", "chat_template_kwargs"))
    if isinstance(prompt, str) and isinstance(completion, str) and not has_chat_columns:
        return Pair(prompt, completion, row.get("system") if row.has_value("system") else "")

    with row.add_location():
        prompt_messages = convert_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        completion_messages = convert_messages(
            [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        )
    if completion_messages[0]["role"] != "assistant":  # the completion repeats the prompt
        prompt_messages, completion_messages = completion_messages[:-1], completion_messages[-1:]
    context_messages = [
        message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt_messages
    ]
    return _build_conversation(row, [*_parse_history(row), *context_messages, *completion_messages])


def _parse_history(row: Row) -> list[Message]:
    """Return the earlier turns of an Alpaca row, which it lists as [instruction, output] pairs."""
    messages = []
    for turn in row.get_json("history", list) if row.has_value("history") else ():
        if not isinstance(turn, list) or len(turn) != 2:
            raise ZooError(f'{row.location}: "history" must hold [prompt, answer] pairs, got {turn!r:.60}.')
        messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return messages


def _build_conversation(row: Row, raw_messages: list[Any]) -> Conversation:
    system = row.get("system") if row.has_value("system") else None
    raw_tools = [tool for name in ("tools", "functions") if row.has_value(name) for tool in row.get_json(name, list)]
    template_kwargs = row.get_json("chat_template_kwargs", dict) if row.has_value("chat_template_kwargs") else {}
    with row.add_location():
        messages = convert_messages(raw_messages)
        if system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if system is not None and messages[0]["content"] != system:
            raise ZooError('the column "system" differs from the system message. Remove one of them.')
        conversation = Conversation(messages, validate_tools(raw_tools), template_kwargs)
        if not conversation.answer_indices:
            raise ZooError("the chat has no answer from the assistant with a weight of 1, so nothing would be scored.")
    return conversation
