"""Tasks that have one correct answer for each row, and report accuracy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import zoo
from zoo.plugin_api import Conversation, ExampleEncoder, Pair, encode_context_continuation, parse_record
from zoo_plugins.options import Count

EXTRA_TOKENS = 8  # generated beyond the longest expected answer, to see whether the model stops


class LastWord(zoo.Task):
    """Whether greedy decoding gives the last word of each row's `text`, as in LAMBADA."""

    def run(self, model: zoo.Model, data: zoo.Data) -> dict[str, Any]:
        pairs = []
        for row in data:
            text = row.get("text").rstrip()
            words = text.rsplit(maxsplit=1)
            if len(words) < 2:
                raise zoo.ZooError(f'{row.location}: "text" needs two or more words.')
            pairs.append(_encode_pair(model, row, words[0], text.removeprefix(words[0])))
        results = list(zoo.likelihoods(model, pairs))
        metrics = _compute_accuracy(data, [result.greedy for result in results], "greedy match of the whole last word")
        return metrics | {"perplexity": math.exp(-sum(result.logprob for result in results) / len(results))}


class MultipleChoice(zoo.Task):
    """Whether the most likely of a row's `choices` after its `prompt` is its `answer`.

    The answer is an index from 0, or the text of a choice. Where it could be either, `answer_type` must say which.
    """

    example_rows = [{"prompt": "One, two,", "choices": ["three", "nine"], "answer": 0}]

    def __init__(self, *, answer_type: Literal["index", "text"] | None = None) -> None:
        self.answer_type = answer_type

    def run(self, model: zoo.Model, data: zoo.Data) -> dict[str, Any]:
        questions = []
        pairs = []
        for row in data:
            choices = _parse_choices(row)
            questions.append((choices, self._find_answer_index(row, choices)))
            prompt = row.get("prompt")
            for choice in choices:
                separator = " " if prompt[-1:].strip() and choice[0].strip() else ""
                pairs.append(_encode_pair(model, row, prompt, separator + choice))

        results = zoo.likelihoods(model, pairs)
        is_correct = []
        is_correct_by_length = []
        for choices, answer_index in questions:
            scores = [result.logprob for result in islice(results, len(choices))]
            scores_per_character = [score / len(choice) for score, choice in zip(scores, choices, strict=True)]
            is_correct.append(scores.index(max(scores)) == answer_index)
            is_correct_by_length.append(scores_per_character.index(max(scores_per_character)) == answer_index)
        metrics = _compute_accuracy(data, is_correct, "highest log-probability")
        return metrics | {"accuracy_by_length": sum(is_correct_by_length) / len(questions)}

    def _find_answer_index(self, row: zoo.Row, choices: list[str]) -> int:
        answer = row.get("answer").strip()
        stripped_choices = [choice.strip() for choice in choices]
        indices = {}
        if answer in stripped_choices and self.answer_type != "index":
            indices["text"] = stripped_choices.index(answer)
        if answer.removesuffix(".0") in map(str, range(len(choices))) and self.answer_type != "text":
            indices["index"] = int(float(answer))
        if not indices:
            expected = {"index": "an index from 0", "text": "a choice", None: "a choice or its index from 0"}
            raise zoo.ZooError(f'{row.location}: "answer" must be {expected[self.answer_type]}, got {answer!r}.')
        if len(set(indices.values())) > 1:
            raise zoo.ZooError(
                f"{row.location}: the answer {answer} is ambiguous: it is a choice, and the index of the choice "
                f'"{choices[indices["index"]]}". Pass --option answer_type=index or --option answer_type=text.'
            )
        return indices.popitem()[1]


class ExactMatch(zoo.Task):
    """Whether greedy decoding gives each row's completion, or the last answer of its chat, outer whitespace aside.

    It takes the rows that training takes. With `chat_template` false, a prompt is continued as it is.
    """

    example_rows = [{"prompt": "One, two,", "completion": " three"}]

    def __init__(self, *, max_new_tokens: Count | None = None, chat_template: bool = True) -> None:
        self.max_new_tokens = max_new_tokens
        self.chat_template = chat_template

    def run(self, model: zoo.Model, data: zoo.Data) -> dict[str, Any]:
        encoder = ExampleEncoder.from_model(model, self.chat_template)
        questions = [question for row in data if (question := _build_question(row, encoder))]
        longest_answer = max((question.answer_token_count for question in questions), default=0)
        options: dict[str, Any] = dict.fromkeys(model.variant.generation.keys() - {"stop_tokens"})
        options["max_new_tokens"] = self.max_new_tokens or longest_answer + EXTRA_TOKENS
        method = "greedy, to the end of the answer's last line"
        if encoder.applies_chat_template:
            options |= {"skip_special": False, "stop": sorted({question.end_text for question in questions} - {""})}
            method = "greedy, with the chat template, to the end of the turn"
        completions = model.generate_batch([question.prompt for question in questions], **options)
        is_correct = [
            question.is_answered_by(completion.text)
            for question, completion in zip(questions, completions, strict=True)
        ]
        return _compute_accuracy(data, is_correct, method)


@dataclass(frozen=True)
class _Question:
    prompt: str | list[int]
    answer: str
    answer_token_count: int
    end_text: str = ""
    """The end-of-turn marker. Without one, the model may go on after the answer's last line."""
    content_marker: str = ""
    """What a chat template writes between the reasoning and the content, such as </think>."""

    def is_answered_by(self, generated_text: str) -> bool:
        if self.content_marker:
            generated_text = generated_text.rpartition(self.content_marker)[2]
        if self.end_text:
            return generated_text.partition(self.end_text)[0].strip() == self.answer
        answer_lines = self.answer.split("\n")
        return generated_text.strip().split("\n")[: len(answer_lines)] == answer_lines


def _build_question(row: zoo.Row, encoder: ExampleEncoder) -> _Question | None:
    record = parse_record(row)
    if record is None:
        raise zoo.ZooError(f"{row.location} is plain text, and exact_match needs a prompt and a completion, or a chat.")
    if isinstance(record, Pair) and record.is_unanswered:
        return None
    with row.add_location():
        turn = encoder.encode_last_answer(record)
    if isinstance(record, Pair) and not encoder.applies_chat_template:
        return _Question(record.raw_prompt, record.completion.strip(), len(turn.answer_ids))

    answer_text = encoder.tokenizer.decode(turn.answer_ids)
    end_text = encoder.end_of_turn.marker if encoder.end_of_turn else ""
    if not end_text or not answer_text.endswith(end_text):
        end_text = encoder.tokenizer.decode(turn.answer_ids[-1:])
    answer_text = answer_text.removesuffix(end_text).strip()
    conversation = record if isinstance(record, Conversation) else record.build_conversation()
    content = conversation.messages[conversation.answer_indices[-1]]["content"].strip()
    preamble_words = answer_text.removesuffix(content).split() if content and answer_text.endswith(content) else []
    if preamble_words:
        return _Question(turn.context_ids, content, len(turn.answer_ids), end_text, preamble_words[-1])
    return _Question(turn.context_ids, answer_text, len(turn.answer_ids), end_text)


def _encode_pair(model: zoo.Model, row: zoo.Row, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """Return the ids to pass to `zoo.likelihoods`. A context that is too long loses its beginning."""
    tokenizer = model.tokenizer
    if model.encoder is not None:
        return tokenizer.encode(context), tokenizer.encode_piece(continuation.strip())
    context_length = model.variant["context_length"]
    context_ids, continuation_ids = encode_context_continuation(tokenizer, context, continuation)
    if not 0 < len(continuation_ids) <= context_length:
        raise zoo.ZooError(
            f"{row.location}: an answer must have 1 to {context_length} tokens, got {len(continuation_ids)}."
        )
    return context_ids[len(continuation_ids) - context_length - 1 :], continuation_ids


def _parse_choices(row: zoo.Row) -> list[str]:
    values = row.get_json("choices", list)
    choices = [str(value) for value in values if isinstance(value, str | int | float) and value != ""]
    if len(choices) < max(len(values), 2):
        raise zoo.ZooError(f'{row.location}: "choices" must be a list of two or more texts, got {values!r:.60}.')
    return choices


def _compute_accuracy(data: zoo.Data, is_correct: Sequence[bool], method: str) -> dict[str, Any]:
    if not is_correct:
        raise zoo.ZooError(f"{data} is empty.")
    return {"accuracy": sum(is_correct) / len(is_correct), "rows": len(is_correct), "method": method}
