"""The loss mask of a chat is each answer with its end-of-turn token, after the prompt that it has at inference."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support import build_tiny_model, raises_zoo_error
from support.chat_templates import (
    TEMPLATE_NAMES,
    WEATHER_CALL,
    WEATHER_TOOL,
    TemplateTokenizer,
    build_chat,
    build_template_tokenizer,
    read_template,
)
from support.datasets import CHATML_TEMPLATE, list_training_examples, mark_trained_text
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer
from zoo.data.examples import ExampleEncoder
from zoo.data.records import Conversation
from zoo.generation import chat_template

EXPECTED_ANSWERS = {
    "HuggingFaceTB-SmolLM3-3B": "%s<|im_end|>",
    "LFM2.5-Instruct": "%s<|im_end|>",
    "Qwen-Qwen3-0.6B": "<think>\n\n</think>\n\n%s<|im_end|>",
    "Qwen3.5-4B": "\n</think>\n\n%s<|im_end|>",
    "google-gemma-2-2b-it": "%s<end_of_turn>",
    "google-gemma-4-31B-it": "%s<turn|>",
    "ibm-granite-granite-4.0": "%s<|end_of_text|>",
    "meta-llama-Llama-3.2-3B-Instruct": "%s<|eot_id|>",
    "microsoft-Phi-3.5-mini-instruct": "%s<|end|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "%s</s>",
    "mistralai-Mistral-Nemo-Instruct-2407": "%s</s>",
    "openai-gpt-oss-120b": "<|channel|>final<|message|>%s<|return|>",
}
JSON_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EXPECTED_CALLS = {
    "Qwen-Qwen3-0.6B": f"<think>\n\n</think>\n\n{JSON_CALL}<|im_end|>",
    "Qwen3.5-4B": "\n</think>\n\n<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>",
    "google-gemma-4-31B-it": '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
    "ibm-granite-granite-4.0": f"{JSON_CALL}<|end_of_text|>",
    "meta-llama-Llama-3.2-3B-Instruct": '{"name": "get_weather", "parameters": {"city": "Oslo"}}<|eot_id|>',
    "mistralai-Ministral-3-14B-Reasoning-2512": '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}</s>',
    "mistralai-Mistral-Nemo-Instruct-2407": '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Oslo"}, '
    '"id": "call00001"}]</s>',
    "openai-gpt-oss-120b": ' to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
}


def list_prompts_and_answers(tokenizer, messages, tools=None):
    """Return the text of every scored span, with all the text before it in its example."""
    spans = []
    for turns in ExampleEncoder(tokenizer).encode_examples(Conversation(messages, tools)):
        previous_ids = []
        for turn in turns:
            spans.append((tokenizer.decode(previous_ids + turn.context_ids), tokenizer.decode(turn.answer_ids)))
            previous_ids += turn.context_ids + turn.answer_ids
    return spans


def render_prompt_with_transformers(tokenizer, messages, tools):
    options = {"chat_template": tokenizer.chat_template, "add_generation_prompt": True, **tokenizer.template_tokens}
    return render_jinja_template([messages], tools=tools, **options)[0][0]


@pytest.mark.parametrize("has_tool_call", [False, True])
@pytest.mark.parametrize("has_system", [False, True])
@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_mask_is_every_answer_in_its_inference_context(name, has_system, has_tool_call):
    tokenizer = build_template_tokenizer(name)
    messages = build_chat(has_system=has_system, has_tool_call=has_tool_call)
    tools = [WEATHER_TOOL] if has_tool_call else None
    if (has_tool_call and name not in EXPECTED_CALLS) or (has_system and name == "google-gemma-2-2b-it"):
        with raises_zoo_error("chat template (does not support tools|cannot render tool calls|failed: System role)"):
            list_prompts_and_answers(tokenizer, messages, tools)
        return
    expected = [
        (
            render_prompt_with_transformers(tokenizer, messages[:index], tools),
            EXPECTED_CALLS[name] if "tool_calls" in message else EXPECTED_ANSWERS[name] % message["content"],
        )
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    assert list_prompts_and_answers(tokenizer, messages, tools) == expected


@pytest.mark.parametrize(("name", "example_count"), [("meta-llama-Llama-3.2-3B-Instruct", 1), ("Qwen-Qwen3-0.6B", 3)])
def test_only_a_template_that_rewrites_history_needs_an_example_for_every_answer(name, example_count):
    examples = ExampleEncoder(build_template_tokenizer(name)).encode_examples(Conversation(build_chat()))
    assert len(examples) == example_count


def test_template_that_numbers_its_turns_gets_the_numbers_of_the_whole_chat():
    template = (
        "{% for message in messages %}{{ loop.index }}:{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}{{ messages | length + 1 }}:{% endif %}"
    )
    prompt, answer = list_prompts_and_answers(TemplateTokenizer(template), build_chat())[-1]
    assert prompt.endswith("4:ANSWER 2</s>5:QUESTION 3</s>6:") and answer == "ANSWER 3</s>"


def test_answer_ends_with_eos_if_the_template_has_no_end_of_turn_marker():
    template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    spans = list_prompts_and_answers(TemplateTokenizer(template), build_chat())
    assert [answer for _, answer in spans] == ["ANSWER 1</s>", "ANSWER 2</s>", "ANSWER 3</s>"]
    assert spans[1][0] == "user: QUESTION 1\n\nassistant: ANSWER 1\n\nuser: QUESTION 2\n\nassistant: "


def test_answer_with_weight_zero_is_context():
    messages = build_chat()
    messages[3]["weight"] = 0
    spans = list_prompts_and_answers(TemplateTokenizer(CHATML_TEMPLATE), messages)
    assert [answer for _, answer in spans] == ["ANSWER 1<|im_end|>", "ANSWER 3<|im_end|>"]
    assert "ANSWER 2" in spans[1][0]


def test_reasoning_is_trained_in_every_answer_and_absent_from_later_prompts():
    messages = [
        message | {"reasoning_content": "WHY"} if index % 2 else message for index, message in enumerate(build_chat())
    ]
    spans = list_prompts_and_answers(build_template_tokenizer("Qwen-Qwen3-0.6B"), messages)
    assert all(answer.startswith("<think>\nWHY\n</think>") and "WHY" not in prompt for prompt, answer in spans)


@pytest.mark.parametrize(
    ("name", "inserted_message", "message"),
    [
        ("microsoft-Phi-3.5-mini-instruct", {"role": "tool", "content": "RESULT"}, 'message 2: .* drops .* "tool"'),
        ("LFM2.5-Instruct", {"role": "assistant", "content": "A", "reasoning_content": "WHY"}, "reasoning_content"),
        ("openai-gpt-oss-120b", {"role": "assistant", "tool_calls": [WEATHER_CALL] * 2}, "every call of get_weather"),
    ],
)
def test_input_that_the_template_drops_is_an_error(name, inserted_message, message):
    messages = build_chat()[:2]
    messages.insert(1, inserted_message)
    with raises_zoo_error(message):
        list_prompts_and_answers(build_template_tokenizer(name), messages)


def test_calls_that_the_tool_parser_writes_into_the_content_are_trained():
    model = build_tiny_model(chat_template=read_template("LFM2.5-Instruct"), context_length=1024)
    [example] = list_training_examples(model, [{"messages": build_chat(has_tool_call=True), "tools": [WEATHER_TOOL]}])
    expected_span = '{<|tool_call_start|>[get_weather(city="Oslo")]<|tool_call_end|><|im_end|>}'
    assert expected_span in mark_trained_text(model.tokenizer, example)


def test_rendered_text_grows_linearly_with_the_number_of_turns(monkeypatch):
    rendered_lengths = []
    render_template = chat_template.render_template

    def record_rendering(*arguments):
        text = render_template(*arguments)
        rendered_lengths[-1] += len(text)
        return text

    monkeypatch.setattr(chat_template, "render_template", record_rendering)
    for repeat_count in (5, 50):
        rendered_lengths.append(0)
        assert len(list_prompts_and_answers(TemplateTokenizer(CHATML_TEMPLATE), build_chat() * repeat_count)) > 1
    assert rendered_lengths[1] < 11 * rendered_lengths[0]


def test_answer_starts_a_new_token_after_the_generation_prompt(pretrained):
    model = pretrained("smollm2-135m-instruct")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "\nHello"}]
    [[turn]] = ExampleEncoder(model.tokenizer).encode_examples(Conversation(messages))
    assert turn.context_ids == chat_template.encode_chat(model.tokenizer, messages[:1])
    assert model.tokenizer.decode(turn.answer_ids) == "\nHello<|im_end|>"


@pytest.mark.parametrize("is_legacy", [False, True])
def test_sentencepiece_example_equals_the_tokenized_chat(is_legacy):
    template = (
        "{% for message in messages %}{% if message.role == 'user' %}{{ '<s>[INST] ' + message.content + ' [/INST]' }}"
        "{% else %}{{ ' ' + message.content + ' </s>' }}{% endif %}{% endfor %}"
    )
    tokenizer_table = write_llama_tokenizer("llama", legacy=is_legacy, chat_template=template)
    model = build_tiny_model(vocab_size=LLAMA_VOCAB_SIZE, tokenizer=tokenizer_table, context_length=128)
    [example] = list_training_examples(model, [{"messages": build_chat()}])
    assert example[0] == chat_template.encode_chat(model.tokenizer, build_chat())
    assert mark_trained_text(model.tokenizer, example).count("[/INST]{ANSWER") == 3
