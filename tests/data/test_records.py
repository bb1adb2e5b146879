"""Every dataset format gives the same tokens and loss mask for the same conversation."""

import json
from pathlib import Path

import pytest

import zoo
from support import build_tiny_model, raises_zoo_error
from support.chat_templates import WEATHER_CALL, WEATHER_TOOL, read_template
from support.datasets import CHATML_TEMPLATE, list_training_examples, mark_trained_text, prepare_run, tokenize_splits

SYSTEM = {"role": "system", "content": "Be brief"}
QUESTION = {"role": "user", "content": "Add\n\n2 and 2"}
ANSWER = {"role": "assistant", "content": "4"}
ONE_TURN_ROWS = {
    "prompt": {"system": "Be brief", "prompt": "Add\n\n2 and 2", "completion": 4},
    "input": {"system": "Be brief", "prompt": "Add", "input": "2 and 2", "completion": "4"},
    "alpaca": {"system": "Be brief", "instruction": "Add", "input": "2 and 2", "output": "4"},
    "sharegpt": {
        "system": "Be brief",
        "conversations": [{"from": "human", "value": "Add\n\n2 and 2"}, {"from": "gpt", "value": "4"}],
    },
    "trl": {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
    "developer": {"messages": [SYSTEM | {"role": "developer"}, QUESTION, ANSWER | {"tool_calls": None}]},
    "json_cell": {"messages": json.dumps([SYSTEM, QUESTION, ANSWER])},
}
FUNCTION_CALL = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
TOOL_MESSAGES = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [WEATHER_CALL]},
    {"role": "tool", "content": "sunny", "tool_call_id": WEATHER_CALL["id"]},
    ANSWER,
]
TOOL_ROWS = {
    "openai": {
        "messages": [QUESTION, {"role": "assistant", "tool_calls": [{"function": FUNCTION_CALL}]}, *TOOL_MESSAGES[2:]],
        "tools": [WEATHER_TOOL],
    },
    "openai_functions": {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": None, "function_call": FUNCTION_CALL},
            {"role": "function", "name": "get_weather", "content": "sunny"},
            ANSWER,
        ],
        "functions": [WEATHER_TOOL["function"]],
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": QUESTION["content"]},
            {"from": "function_call", "value": json.dumps(WEATHER_CALL["function"])},
            {"from": "observation", "value": "sunny"},
            {"from": "gpt", "value": "4"},
        ],
        "tools": json.dumps([WEATHER_TOOL["function"]]),
    },
}


def build_chat_model(template=CHATML_TEMPLATE):
    return build_tiny_model(chat_template=template, context_length=2048, n_layers=1)


def describe_examples(model, rows, **options):
    return [mark_trained_text(model.tokenizer, example) for example in list_training_examples(model, rows, **options)]


@pytest.mark.parametrize("name", ONE_TURN_ROWS)
def test_one_turn_has_the_same_tokens_and_mask_in_every_format(name):
    assert describe_examples(build_chat_model(), [ONE_TURN_ROWS[name]]) == [
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nAdd\n\n2 and 2<|im_end|>\n"
        "<|im_start|>assistant\n{4<|im_end|>}"
    ]


@pytest.mark.parametrize("name", TOOL_ROWS)
def test_tool_call_has_the_same_tokens_and_mask_in_every_format(name):
    model = build_chat_model(read_template("ibm-granite-granite-4.0"))
    [expected] = describe_examples(model, [{"messages": TOOL_MESSAGES, "tools": [WEATHER_TOOL]}])
    assert '{<tool_call>\n{"name": "get_weather"' in expected and "Return the weather" in expected
    assert describe_examples(model, [TOOL_ROWS[name]]) == [expected]


def test_pairs_are_split_as_their_equivalent_conversations():
    pairs = [{"prompt": str(number), "completion": "4"} for number in range(40)]
    chats = [{"messages": [{"role": "user", "content": str(number)}, ANSWER]} for number in range(40)]
    assert tokenize_splits(build_chat_model(), pairs, 0.2) == tokenize_splits(build_chat_model(), chats, 0.2)


def test_assistant_turns_in_a_trl_prompt_are_context():
    row = {"prompt": [QUESTION, ANSWER | {"content": "5"}, QUESTION], "completion": [ANSWER]}
    [text] = describe_examples(build_chat_model(), [row])
    assert text.count("{") == 1 and "assistant\n5<|im_end|>" in text


def test_pair_is_joined_as_it_is_without_the_chat_template():
    row = {"system": "Be brief", "prompt": "q", "completion": " a"}
    assert describe_examples(build_chat_model(), [row], chat_template=False) == ["Be brief\n\nq{ a\n}"]
    assert describe_examples(build_tiny_model(), [row]) == ["Be brief\n\nq{ a\n}"]


def test_rows_with_a_blank_completion_are_skipped_and_counted(caplog):
    rows = [{"prompt": "q", "completion": completion} for completion in ("", "a", None)]
    assert describe_examples(build_tiny_model(), rows) == ["q{a\n}"]
    assert "2 rows have a blank completion" in caplog.text
    assert zoo.evaluate(build_tiny_model(), rows, "exact_match")["rows"] == 1


def test_two_possible_formats_are_an_error_unless_column_decides():
    rows = [{"text": "An article", "source": "news", "target": "0"}]
    model = build_tiny_model()
    with raises_zoo_error("row 1: the columns match several formats.*--column text or --column source=source"):
        tokenize_splits(model, rows)
    assert bytes(tokenize_splits(model, rows, column="text")[0]) == b"An article"
    assert bytes(tokenize_splits(model, rows, column="source=source")[0]) == b"news0\n"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"body": "words", "id": 1}], "row 1: the columns body, id match no dataset format"),
        ([{"text": "a"}, {"prompt": "a", "completion": "b"}], "row 2 has the format prompt/completion"),
        ([{"messages": [QUESTION]}], "row 1: the chat has no answer"),
        ([{"messages": [QUESTION, ANSWER | {"weight": 0.5}]}], 'message 2: "weight" must be 0 or 1'),
        ([{"messages": [SYSTEM, QUESTION, ANSWER], "system": "Be long"}], '"system" differs'),
        ([{"prompt": None, "completion": "b"}], '"prompt" cannot be null'),
        ([{"prompt": "a", "completion": " "}], "has only blank completions"),
        ([{"prompt": "a", "completion": "b", "label": False}], '"label" is false'),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], 'would ignore "rejected"'),
    ],
)
def test_invalid_rows_are_reported_before_anything_is_written(rows, message):
    with raises_zoo_error(message):
        zoo.train(build_tiny_model(), rows, "run")
    assert not Path("run").exists()


def test_one_side_of_preference_rows_can_be_trained_on():
    row = {
        "prompt": QUESTION["content"],
        "chosen": [QUESTION, ANSWER],
        "rejected": [QUESTION, ANSWER | {"content": "5"}],
    }
    model = build_chat_model()
    expected = describe_examples(model, [{"messages": [QUESTION, ANSWER]}])
    assert describe_examples(model, [row], column="completion=chosen") == expected
    assert prepare_run(model, [row], [row], column="completion=chosen").summaries[0].unused_columns == {
        "rejected": None
    }
