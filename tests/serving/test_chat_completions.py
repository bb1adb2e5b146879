"""`/v1/chat/completions`, through the `openai` client."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.chat_templates import WEATHER_TOOL

MESSAGES = [{"role": "user", "content": "hi"}]
GREEDY_REQUEST = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_completion_tokens": 9}
UNIT_SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}


def test_text_parts_give_the_answer_and_the_logprobs_of_model_chat(client, model):
    expected = model.chat(MESSAGES, max_new_tokens=9, logprobs=2)
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    request = GREEDY_REQUEST | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    [choice] = client.chat.completions.create(**request).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [entry.bytes[0] for entry in choice.logprobs.content] == expected.token_ids
    assert [top.bytes[0] for top in choice.logprobs.content[0].top_logprobs] == list(expected.logprobs[0].top)


def test_a_stream_has_the_role_the_text_and_every_logprob(client, model):
    expected = model.chat(MESSAGES, max_new_tokens=9)
    choices = [
        chunk.choices[0] for chunk in client.chat.completions.create(**GREEDY_REQUEST, logprobs=True, stream=True)
    ]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == expected.text
    assert [entry.bytes[0] for choice in choices for entry in choice.logprobs.content] == expected.token_ids


def test_logprobs_omit_the_end_token(client):
    response = client.chat.completions.create(**GREEDY_REQUEST, logprobs=True, extra_body={"forced_tokens": [97, 0]})
    assert [entry.token for entry in response.choices[0].logprobs.content] == ["a"]


def test_response_format_constrains_the_content(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": UNIT_SCHEMA}}
    response = client.chat.completions.create(model="tiny", messages=MESSAGES, response_format=response_format)
    assert json.loads(response.choices[0].message.content) in ({"unit": "C"}, {"unit": "F"})


@pytest.mark.parametrize(
    "parameters",
    [
        {"top_k": 0},
        {"top_k": -1},
        {"stop": ""},
        {"stop": []},
        {"modalities": ["text"]},
        {"messages": [MESSAGES[0] | {"tool_calls": None, "cache_control": {"type": "ephemeral"}}]},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False},
        {"tools": None, "tool_choice": None, "reasoning_effort": "none"},
        {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "cache_prompt": True, "store": False},
        {"logit_bias": {}, "frequency_penalty": 0, "repetition_penalty": 1, "min_p": 0, "length_penalty": 1},
    ],
    ids=str,
)
def test_a_no_op_value_does_not_change_the_answer(client, parameters):
    request = GREEDY_REQUEST | {"temperature": 1, "seed": 0}
    expected = client.chat.completions.create(**request).choices
    assert client.chat.completions.create(**request, extra_body=parameters).choices == expected


def request_message(client, stream, **request):
    """Return the answer's choice, after validating each object against the client's types."""
    if not stream:
        response = client.chat.completions.create(**request)
        return ChatCompletion.model_validate(response.to_dict()).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    return state.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_completes_a_two_step_tool_loop(agent_client, stream):
    messages = [{"role": "user", "content": "Weather in Oslo and Rome?"}]
    first = request_message(agent_client, stream, model="agent", messages=messages, tools=[WEATHER_TOOL])
    assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "Two cities.")
    assert not first.message.content
    messages.append(first.message)
    for call in first.message.tool_calls:
        city = json.loads(call.function.arguments)["city"]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"sunny in {city}"})
    second = request_message(agent_client, stream, model="agent", messages=messages, tools=[WEATHER_TOOL])
    assert (second.finish_reason, second.message.content) == ("stop", "It is sunny in both.")


def test_a_named_tool_choice_gives_a_valid_call_without_thinking(agent_client):
    response = agent_client.chat.completions.create(
        model="random",
        messages=MESSAGES,
        tools=[WEATHER_TOOL, {"type": "function", "function": {"name": "set_unit", "parameters": UNIT_SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "set_unit"}},
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    message = response.choices[0].message
    [call] = message.tool_calls
    assert call.function.name == "set_unit"
    assert json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})
    assert "reasoning_content" not in message.to_dict()


def test_reasoning_effort_none_disables_thinking(agent_client):
    request = {"model": "random", "messages": MESSAGES, "max_tokens": 0}
    default_usage = agent_client.chat.completions.create(**request).usage
    usage = agent_client.chat.completions.create(**request, reasoning_effort="none").usage
    assert usage.prompt_tokens - default_usage.prompt_tokens == len("<think>\n\n</think>\n\n")
