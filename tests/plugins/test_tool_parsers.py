"""The built-in tool parsers, against the calls that real chat templates render."""

import random

import jsonschema
import pytest

import zoo
from support import raises_zoo_error
from support.chat_templates import TEMPLATE_NAMES, WEATHER_TOOL, build_template_tokenizer, read_template
from support.scripted_chat import PARSERS_BY_TEMPLATE, build_template_model, script_answer
from zoo.generation.chat_template import render_chat
from zoo.generation.response_parser import ResponseParser
from zoo.generation.tool_calling import find_tool_parser
from zoo.registry.part_config import find_part

QUESTION = {"role": "user", "content": "Plan a trip."}
SINGLE_CALL_PARSERS = ("llama3", "harmony")
END_OF_TURN_MARKERS = ("<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "</s>")
TRIP_SCHEMA = {
    "type": "object",
    "properties": {
        "budget": {"type": "number"},
        "city": {"type": "string"},
        "code": {"type": "string"},
        "is_urgent": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["city"],
    "$defs": {"stop": {"type": "object", "properties": {"days": {"type": "integer"}, "name": {"type": "string"}}}},
}
TRIP_TOOL = {"type": "function", "function": {"name": "plan-trip", "description": "Plan.", "parameters": TRIP_SCHEMA}}
TRIP_ARGUMENTS = {
    "budget": -1.5,
    "city": 'São "Paulo" \\ 猫,\n{a: [1]} </tool_call> <tool_call|> [TOOL_CALLS] <|tool_call_end|> <|call|>',
    "code": "007",
    "is_urgent": True,
    "note": None,
    "stops": [{"days": 2, "name": "12"}, {}],
}
CALLS = [zoo.ToolCall("plan-trip", TRIP_ARGUMENTS), zoo.ToolCall("plan-trip", {"city": "12"})]
TOOLS = [zoo.Tool("plan-trip", TRIP_SCHEMA)]


@pytest.fixture(scope="module")
def registry():
    return zoo.Registry()


def create_parser(registry, parser_name, tools=TOOLS, prompt_suffix=""):
    return find_part(registry, "tool_parser", parser_name).cls(tools, prompt_suffix)


def parse_chunks(tool_parser, chunks):
    """Return the content, the reasoning and the calls."""
    parser = ResponseParser(tool_parser)
    deltas = [delta for chunk in chunks for delta in parser.parse_chunk(chunk)] + parser.parse_chunk("", last=True)
    content = "".join(delta.content for delta in deltas)
    reasoning = "".join(delta.reasoning for delta in deltas)
    return content, reasoning, [delta.tool_call for delta in deltas if delta.tool_call]


def render_answer(registry, template_name, **answer):
    """Return the prompt, and the text that the template adds to it for an assistant message, without its EOS."""
    tokenizer = build_template_tokenizer(template_name)
    parser_class = find_tool_parser(registry, tokenizer.chat_template).cls
    options = {
        "tools": [TRIP_TOOL],
        "template_kwargs": {"enable_thinking": True},
        "prepare_messages": parser_class.prepare_messages,
    }
    prompt = render_chat(tokenizer, [QUESTION], **options)
    text = render_chat(tokenizer, [QUESTION, {"role": "assistant", **answer}], add_generation_prompt=False, **options)
    assert text.startswith(prompt)
    response = text.removeprefix(prompt).rstrip("\n")
    for marker in END_OF_TURN_MARKERS:
        response = response.removesuffix(marker)
    return prompt, response


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_the_parser_is_selected_from_the_template(registry, template_name):
    expected = (PARSERS_BY_TEMPLATE | {"HuggingFaceTB-SmolLM3-3B": "think"}).get(template_name)
    parser = find_tool_parser(registry, read_template(template_name))
    assert (parser and parser.name) == expected


@pytest.mark.parametrize(("template_name", "parser_name"), PARSERS_BY_TEMPLATE.items())
def test_rendered_calls_parse_back_at_any_split(registry, template_name, parser_name):
    calls = CALLS[:1] if parser_name in SINGLE_CALL_PARSERS else CALLS
    tool_calls = [call.to_dict() for call in calls]
    prompt, text = render_answer(registry, template_name, tool_calls=tool_calls, reasoning_content="I should plan.")
    expected = ("", "I should plan." if "I should plan." in text else "", calls)
    parser = create_parser(registry, parser_name, prompt_suffix=prompt)
    assert parse_chunks(parser, text) == expected
    for index in range(len(text) + 1):
        assert parse_chunks(parser, [text[:index], text[index:]]) == expected


@pytest.mark.parametrize(("template_name", "parser_name"), PARSERS_BY_TEMPLATE.items())
def test_the_grammar_of_a_strict_tool_allows_the_rendered_call(registry, template_name, parser_name):
    call = zoo.ToolCall("plan-trip", TRIP_ARGUMENTS | {"city": 'São "Paulo"\n', "note": "quiet"})
    _, text = render_answer(registry, template_name, tool_calls=[call.to_dict()], reasoning_content="I should plan.")
    if parser_name == "mistral_list":  # The template adds the id, which the model does not write.
        text = text.replace(f', "id": "{call.id}"', "")
    if parser_name == "qwen_xml":  # The template writes Python's spelling, and the grammar has JSON's.
        text = text.replace("True", "true")
    strict_tool = {"type": "function", "function": TRIP_TOOL["function"] | {"strict": True}}
    answer = build_template_model(template_name).chat(
        [QUESTION],
        tools=[strict_tool],
        chat_template_kwargs={"enable_thinking": True},
        processors=[script_answer(text)],
    )
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("", [call], "tool_calls")


BOUNDED_SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "label": {"type": "string", "minLength": 1, "maxLength": 3},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"enum": ["C", "1", 2, None]},
    },
    "required": ["count", "place", "unit"],
    "additionalProperties": False,
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("template_name", PARSERS_BY_TEMPLATE)
def test_a_random_model_makes_valid_required_calls(template_name):
    tool = {"name": "measure", "description": "Measure.", "parameters": BOUNDED_SCHEMA}
    answers = build_template_model(template_name).chat(
        [QUESTION], tools=[tool, WEATHER_TOOL], tool_choice={"name": "measure"}, n=2, seed=0, max_new_tokens=700
    )
    for answer in answers:
        assert (answer.finish_reason, answer.text) == ("tool_calls", "")
        [call] = answer.tool_calls
        assert call.name == "measure"
        jsonschema.validate(call.arguments, BOUNDED_SCHEMA)


def create_random_value(rng, depth=0):
    text = "".join(rng.choices("ab \n\"'\\{}[](),:=<>é猫", k=rng.randrange(6)))
    values = [text, rng.randint(-99, 99), rng.random(), True, False, None]
    if depth < 2:
        values.append([create_random_value(rng, depth + 1) for _ in range(rng.randrange(3))])
        values.append({f"key_{index}": create_random_value(rng, depth + 1) for index in range(rng.randrange(3))})
    return rng.choice(values)


@pytest.mark.parametrize("parser_name", sorted(set(PARSERS_BY_TEMPLATE.values())))
def test_random_arguments_round_trip(registry, parser_name):
    rng = random.Random(0)
    for _ in range(60):
        arguments = {f"key_{index}": create_random_value(rng) for index in range(rng.randrange(4))}
        properties = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
        parser = create_parser(registry, parser_name, [zoo.Tool("f", {"type": "object", "properties": properties})])
        call = zoo.ToolCall("f", arguments)
        assert parse_chunks(parser, parser.format_calls([call])) == ("", "", [call])


@pytest.mark.parametrize("parser_name", sorted(set(PARSERS_BY_TEMPLATE.values())))
def test_a_truncated_call_stays_content(registry, parser_name):
    parser = create_parser(registry, parser_name)
    text = parser.format_calls([zoo.ToolCall("plan-trip", {"city": "Oslo and Rome"})]).partition(" and")[0]
    assert parse_chunks(parser, text) == (text.strip(), "", [])


@pytest.mark.parametrize(
    ("parser_name", "text", "expected_content"),
    [
        (
            "hermes",
            'Wait.\n<tool_call>{"name": "plan-trip", "arguments": "{\\"city\\": \\"12\\"}"}</tool_call>',
            "Wait.",
        ),
        ("lfm2", "<|tool_call_start|>[plan-trip(city='12')]<|tool_call_end|>Checking.", "Checking."),
        ("llama3", '<|python_tag|>{"type": "function", "name": "plan-trip", "parameters": {"city": "12"}}', ""),
        ("mistral", '[TOOL_CALLS]plan-trip[CALL_ID]abcdefghi[ARGS]{"city": "12"}', ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.plan-trip <|constrain|>json<|message|>{"city":"12"}',
            "Wait.",
        ),
    ],
)
def test_other_spellings_of_a_call_are_parsed(registry, parser_name, text, expected_content):
    assert parse_chunks(create_parser(registry, parser_name), text) == (expected_content, "", CALLS[1:])


def test_a_json_answer_of_llama_is_not_a_call(registry):
    text = '{"name": "Ada", "age": 36}'
    assert parse_chunks(create_parser(registry, "llama3"), text) == (text, "", [])


def test_a_keyword_that_the_syntax_cannot_enforce_is_an_error():
    tool = {"name": "f", "parameters": {"type": "object", "minProperties": 1}}
    with raises_zoo_error("cannot enforce minProperties"):
        build_template_model("LFM2.5-Instruct").chat([QUESTION], tools=[tool], tool_choice="required")


@pytest.mark.parametrize("template_name", ["Qwen3.5-4B", "google-gemma-4-31B-it"])
def test_nested_references_are_expanded_once(template_name):
    definitions = {f"level_{index}": {"anyOf": [{"$ref": f"#/$defs/level_{index + 1}"}] * 2} for index in range(28)}
    definitions["level_28"] = {"const": 7}
    value_schema = {"$ref": "#/$defs/level_0"}
    parameters = {"type": "object", "properties": {"x": value_schema}, "required": ["x"], "$defs": definitions}
    tool = {"name": "f", "description": "F.", "parameters": parameters}
    answer = build_template_model(template_name).chat(
        [QUESTION], tools=[tool], tool_choice={"name": "f"}, chat_template_kwargs={"enable_thinking": False}
    )
    assert answer.tool_calls == [zoo.ToolCall("f", {"x": 7})]
