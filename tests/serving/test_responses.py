"""`/v1/responses`, through the `openai` client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.chat_templates import WEATHER_TOOL

TOOLS = [{"type": "function", "strict": False, **WEATHER_TOOL["function"]}]


def create_response(client, stream, **request):
    if not stream:
        return client.responses.create(**request)
    with client.responses.stream(**request) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_completes_a_two_step_tool_loop(agent_client, stream):
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Weather in Oslo and Rome?"}]}]
    first = create_response(agent_client, stream, model="agent", input=items, tools=TOOLS)
    reasoning, *calls = first.output
    assert reasoning.content[0].text == "Two cities."
    assert [call.type for call in calls] == ["function_call", "function_call"]
    items += first.output
    for call in calls:
        city = json.loads(call.arguments)["city"]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": f"sunny in {city}"})
    second = create_response(agent_client, stream, model="agent", input=items, tools=TOOLS)
    assert (second.status, second.output_text) == ("completed", "It is sunny in both.")
    assert second.usage.output_tokens_details.reasoning_tokens == len("<think>\nBoth are known.")


@pytest.mark.parametrize("text", ["Weather?", "sunny in Oslo, sunny in Rome"])
def test_every_event_is_valid_under_the_clients_types(agent_client, text):
    events = list(agent_client.responses.create(model="agent", input=text, tools=TOOLS, stream=True))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for index, event in enumerate(events):
        assert adapter.validate_python(event.to_dict()).sequence_number == index
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output


def test_the_answer_matches_model_chat_and_reports_truncation(client, model):
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]
    expected = model.chat(messages, max_new_tokens=9)
    response = client.responses.create(model="tiny", instructions="be", input="hi", temperature=0, max_output_tokens=9)
    Response.model_validate(response.to_dict())
    assert response.output_text == expected.text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_client_parses_a_structured_output(client):
    class Answer(pydantic.BaseModel):
        unit: Literal["C", "F"]

    assert client.responses.parse(model="tiny", input="hi", text_format=Answer).output_parsed.unit in ("C", "F")


def test_an_error_during_a_stream_is_a_failed_event(client):
    banned_tokens = {str(token_id): -1e39 for token_id in range(256)}
    *_, last_event = client.responses.create(
        model="tiny", input="hi", stream=True, extra_body={"logit_bias": banned_tokens}
    )
    assert last_event.type == "response.failed"
    assert "no token" in last_event.response.error.message


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"conversation": "conv_1"}, "conversation: it is not supported"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "only the type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]}, "text parts"),
        ({"reasoning": {"effort": "high"}}, "does not support"),
    ],
)
def test_an_unsupported_parameter_is_a_400(client, parameters, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.responses.create(**{"model": "tiny", "input": "hi"} | parameters)
