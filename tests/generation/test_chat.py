"""`model.chat`, `zoo.Chat` and `zoo chat`."""

import pytest

import zoo
from support import build_tiny_model, oracle, raises_zoo_error, run_cli
from support.scripted_chat import MINIMAL_TEMPLATE
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer

MODEL_NAME = "smollm2-135m-instruct"


def build_chat_model():
    return build_tiny_model(chat_template=MINIMAL_TEMPLATE)


def test_the_answer_matches_transformers_through_python_and_the_command(pretrained):
    reference_model, tokenizer = oracle.open_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    [expected_ids] = oracle.generate_ids(reference_model, prompt_ids, max_new_tokens=30)
    answer = pretrained(MODEL_NAME).chat(messages, max_new_tokens=30)
    assert answer.token_ids == expected_ids
    assert "Paris" in answer.text
    result = run_cli("chat", MODEL_NAME, "--max-new-tokens", 30, input=messages[0]["content"])
    assert result.stdout == answer.text + "\n"


def test_a_model_without_a_template_points_to_generate():
    with raises_zoo_error("no chat template.*generate"):
        build_tiny_model().chat("hi")


def test_the_developer_role_is_the_system_role():
    chat = zoo.Chat(build_chat_model())
    request = chat.create_request([{"role": "developer", "content": "be"}, {"role": "user", "content": "hi"}])
    assert bytes(request.prompt_ids) == b"s:be;u:hi;a:"


def test_a_sentencepiece_answer_has_no_leading_space_unless_a_constraint_requires_it():
    tokenizer = write_llama_tokenizer("llama", chat_template=MINIMAL_TEMPLATE)
    model = build_tiny_model(vocab_size=LLAMA_VOCAB_SIZE, tokenizer=tokenizer)
    options = {"forced_tokens": model.tokenizer.encode_continuation(" Hello there"), "max_new_tokens": 2}
    assert model.chat("hi", **options).text == "Hello there"
    assert model.generate("hi", **options).text == " Hello there"
    assert model.chat("hi", choices=[" yes"]).text == " yes"


def test_the_history_is_prefilled_once():
    model = build_chat_model()
    token_counts = []
    model.embedding.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    chat = zoo.Chat(model, "be", frozen_model=True, max_new_tokens=1, logit_bias={ord("k"): 100})
    chat.say("one")
    chat.say("two")
    assert token_counts == [len("s:be;u:one;a:"), len("k;u:two;a:")]


def test_the_oldest_turns_are_dropped_and_the_system_message_stays():
    chat = zoo.Chat(build_chat_model(), "be", choices=["ok"], stop_tokens=[0], max_new_tokens=4)
    for turn_index in range(8):
        chat.say(f"turn {turn_index}")
    prompt = bytes(chat.create_request("last").prompt_ids).decode()
    assert prompt == "s:be;u:turn 5;a:ok;u:turn 6;a:ok;u:turn 7;a:ok;u:last;a:"
    assert (len(chat.messages), chat.dropped_message_count) == (17, 10)


@pytest.mark.parametrize("options", [{}, {"beams": 2}])
def test_a_stream_joins_to_the_answer_in_the_history(options):
    chat = zoo.Chat(build_chat_model(), regex="[a-z]{5}", stop_tokens=[0], **options)
    text = "".join(chat.stream("hi"))
    assert len(text) == 5
    assert chat.messages[-1] == {"role": "assistant", "content": text}


def test_an_interrupt_ends_the_answer_and_not_the_chat(monkeypatch):
    original_step = zoo.Engine.step
    step_count = 0

    def interrupt_third_step(engine):
        nonlocal step_count
        step_count += 1
        if step_count == 3:
            raise KeyboardInterrupt
        return original_step(engine)

    monkeypatch.setattr(zoo.Engine, "step", interrupt_third_step)
    monkeypatch.setattr("zoo.cli.flags.load", lambda *_, **__: build_chat_model())
    result = run_cli("chat", "any", "--regex", "[a-z]{6}", "--stop-tokens", 0, "--draft", "false", input="one\ntwo\n")
    assert result.exit_code == 0
    assert [len(line) for line in result.stdout.splitlines()] == [2, 6]
