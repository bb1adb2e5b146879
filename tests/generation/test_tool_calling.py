"""Tools and reasoning in `model.chat`, `zoo.Chat` and `zoo chat`."""

import json
from pathlib import Path

import pytest

import zoo
from support import raises_zoo_error, run_cli
from support.chat_templates import WEATHER_TOOL
from support.scripted_chat import (
    PARSERS_BY_TEMPLATE,
    QWEN3,
    answer_weather_question,
    build_template_model,
    script_answer,
    script_answers,
)

WEATHER_CALLS = [zoo.ToolCall("get_weather", {"city": city}) for city in ("Oslo", "Rome")]
WEATHER_OPTIONS = {"tools": [WEATHER_TOOL], "processors": [script_answers(answer_weather_question)]}


@pytest.fixture(scope="module")
def model():
    return build_template_model(QWEN3)


def test_a_chat_completes_a_tool_loop(model):
    chat = zoo.Chat(model, **WEATHER_OPTIONS)
    first = chat.say("Weather in Oslo and Rome?")
    assert (first.reasoning, first.text, first.tool_calls) == ("Two cities.", "", WEATHER_CALLS)
    assert first.finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"sunny in {call.arguments['city']}"}
        for call in first.tool_calls
    ]
    assert "".join(chat.stream(results)) == "It is sunny in both."
    assert (chat.completion.reasoning, chat.completion.finish_reason) == ("Both are known.", "stop")


def test_the_chat_command_prints_calls_and_reads_their_results(monkeypatch):
    model = build_template_model(QWEN3, generation={"processors": WEATHER_OPTIONS["processors"]})
    monkeypatch.setattr("zoo.cli.flags.load", lambda *_, **__: model)
    Path("tools.json").write_text(json.dumps([WEATHER_TOOL]))
    result = run_cli("chat", "any", "--tools", "tools.json", input="Weather?\nsunny in Oslo\nsunny in Rome\n")
    *call_lines, answer_line = result.stdout.splitlines()
    assert [zoo.ToolCall(**json.loads(line)) for line in call_lines] == WEATHER_CALLS
    assert answer_line == "It is sunny in both."
    assert result.stderr.endswith("Two cities.\nBoth are known.\n")


def test_without_parallel_calls_generation_ends_after_the_first(model):
    answer = model.chat("Weather?", parallel_tool_calls=False, **WEATHER_OPTIONS)
    assert answer.tool_calls == WEATHER_CALLS[:1]
    assert "Rome" not in model.tokenizer.decode(answer.token_ids)


def test_tool_choice_none_gives_the_answer_without_tools(model):
    expected = model.chat("Weather?", max_new_tokens=8, logprobs=0)
    assert model.chat("Weather?", tools=[WEATHER_TOOL], tool_choice="none", max_new_tokens=8, logprobs=0) == expected


def test_a_strict_tool_corrects_an_invalid_call(model):
    parameters = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    script = script_answer('Sure.<tool_call>\n{"name": "f", "arguments": {"unit": "K"}}\n</tool_call>')
    units = []
    for strict in (False, True):
        answer = model.chat(
            "Go.", tools=[{"name": "f", "parameters": parameters, "strict": strict}], processors=[script]
        )
        assert answer.text == "Sure."
        units.append(answer.tool_calls[0].arguments["unit"])
    assert units in (["K", "C"], ["K", "F"])


@pytest.mark.parametrize("template_name", PARSERS_BY_TEMPLATE)
def test_every_call_and_result_of_the_history_reaches_the_prompt(template_name):
    model = build_template_model(template_name)
    calls = [call.to_dict() | {"id": f"call_of_another_server_{index}"} for index, call in enumerate(WEATHER_CALLS)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"RESULT{index}"} for index, call in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "Weather?"}, {"role": "assistant", "tool_calls": calls}, *results]
    prompt_ids = zoo.Chat(model, tools=[WEATHER_TOOL]).create_request(messages).prompt_ids
    prompt = model.tokenizer.decode(prompt_ids)
    assert all(text in prompt for text in ("Oslo", "Rome", "RESULT0", "RESULT1"))


@pytest.mark.parametrize(
    ("template_name", "template_kwargs", "text"),
    [
        ("HuggingFaceTB-SmolLM3-3B", {}, "<think>\nHm.\n</think>\nYes."),
        ("Qwen3.5-4B", {}, "Hm.\n</think>\n\nYes."),
        ("google-gemma-4-31B-it", {"enable_thinking": True}, "<|channel>thought\nHm.\n<channel|>Yes."),
        ("mistralai-Ministral-3-14B-Reasoning-2512", {}, "[THINK]Hm.[/THINK]Yes."),
        (
            "openai-gpt-oss-120b",
            {},
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
        ),
    ],
)
def test_reasoning_is_separate_from_the_content(template_name, template_kwargs, text):
    model = build_template_model(template_name)
    answer = model.chat("Is it?", chat_template_kwargs=template_kwargs, processors=[script_answer(text)])
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", "Yes.", "stop")


def test_with_thinking_disabled_the_whole_answer_is_content():
    options = {"chat_template_kwargs": {"enable_thinking": False}, "processors": [script_answer("Yes.")]}
    answer = build_template_model("Qwen3.5-4B").chat("Is it?", **options)
    assert (answer.reasoning, answer.text) == (None, "Yes.")


def test_tool_parser_false_returns_the_raw_text(model):
    text = "<think>Hm.</think>Yes."
    assert model.chat("Is it?", tool_parser=False, processors=[script_answer(text)]).text == text


@pytest.mark.parametrize("template_name", ["Qwen3.5-4B", "openai-gpt-oss-120b", "meta-llama-Llama-3.2-3B-Instruct"])
def test_a_json_schema_applies_to_the_content_after_any_reasoning(template_name):
    answer = build_template_model(template_name).chat("Is it?", json_schema={"enum": [[1], [2]]}, max_new_tokens=200)
    assert answer.finish_reason == "stop"
    assert json.loads(answer.text) in ([1], [2])


def test_guards_see_the_arguments_of_generated_and_earlier_calls(model):
    guard = {"type": "phrases", "phrases": ["Rome"]}
    answer = model.chat("Weather?", guards=[guard], **WEATHER_OPTIONS)
    assert (answer.finish_reason, answer.tool_calls) == ("blocked", WEATHER_CALLS[:1])
    history = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [WEATHER_CALLS[1].to_dict()]}]
    assert model.chat(history, guards=[guard], max_new_tokens=1).finish_reason == "blocked"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "needs at least one entry in tools"),
        ({"tools": [WEATHER_TOOL], "tool_choice": "any"}, "tool_choice: must be"),
        ({"tools": [WEATHER_TOOL], "tool_choice": {"name": "get_wether"}}, 'Did you mean "get_weather"'),
        ({"tools": [WEATHER_TOOL, WEATHER_TOOL]}, "defined twice"),
        ({"tools": [{"name": "a b"}]}, "a name must have"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "JSON Schema of an object"),
        ({"tools": [WEATHER_TOOL], "regex": "a"}, "constraint other than json_schema"),
        ({"tools": [WEATHER_TOOL], "tool_parser": "think"}, "Set tool_parser"),
        ({"tool_parser": "hermez"}, 'Did you mean "hermes"'),
        ({"chat_template_kwargs": "x"}, "chat_template_kwargs: must be a table"),
    ],
)
def test_invalid_tool_options_are_rejected(model, options, message):
    with raises_zoo_error(message):
        model.chat("Go.", **options)


def test_tools_are_rejected_if_the_template_does_not_render_them():
    with raises_zoo_error("does not support tools"):
        build_template_model("google-gemma-2-2b-it").chat("Go.", tools=[WEATHER_TOOL])
