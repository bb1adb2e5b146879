"""`/v1/completions`, and the routes for models, tokenizers and metrics."""

import json

import pytest

from support import build_tiny_model, compute_logits
from support.scripted_chat import MINIMAL_TEMPLATE
from support.sentencepiece_vocabulary import LLAMA_VOCAB_SIZE, write_llama_tokenizer
from support.server import run_server, send_request

SAMPLING_OPTIONS = {
    "seed": 1,
    "n": 2,
    "top_p": 0.9,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {"65": 3},
    "stop": ["AA"],
}


def test_completions_match_generate(client, model):
    expected = model.generate_batch(["one", "two"], max_new_tokens=16, **SAMPLING_OPTIONS)
    response = client.completions.create(model="tiny", prompt=["one", "two"], **SAMPLING_OPTIONS)
    assert [choice.text for choice in response.choices] == [completion.text for completion in expected]
    assert [choice.finish_reason for choice in response.choices] == [
        completion.finish_reason for completion in expected
    ]
    assert response.usage.prompt_tokens == 6
    assert response.usage.completion_tokens == sum(len(completion.token_ids) for completion in expected)


def test_a_stream_joins_to_the_whole_response(client):
    request = {"model": "tiny", "prompt": [[*b"one"], [*b"two"]], **SAMPLING_OPTIONS}
    expected = client.completions.create(**request)
    *chunks, usage_chunk = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for expected_choice in expected.choices:
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == expected_choice.index]
        assert "".join(choice.text for choice in choices) == expected_choice.text
        assert [choice.finish_reason for choice in choices if choice.finish_reason] == [expected_choice.finish_reason]
    assert (usage_chunk.choices, usage_chunk.usage) == ([], expected.usage)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_and_exactly_max_tokens_of_output(client, model, max_tokens):
    prompt_ids = list(b"abc def " * 40)
    [choice] = client.completions.create(
        model="tiny", prompt=prompt_ids, echo=True, logprobs=1, max_tokens=max_tokens, logit_bias={"0": 100}
    ).choices
    expected = compute_logits(model, prompt_ids)[0].log_softmax(-1)[range(320), [*prompt_ids[1:], 0]].tolist()
    assert choice.text == bytes(prompt_ids).decode()
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected[: 319 + max_tokens], abs=1e-4)
    assert len(choice.logprobs.top_logprobs) == len(choice.logprobs.tokens) == 320 + max_tokens


@pytest.mark.parametrize("top_count", [0, 1])
def test_top_logprobs_include_the_sampled_token(client, top_count):
    logprobs = client.completions.create(model="tiny", prompt="a", logprobs=top_count, seed=0).choices[0].logprobs
    actual = [top[token] for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True)]
    assert actual == logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
def test_text_offsets_count_characters(client, stream):
    options = {"echo": True, "logprobs": 0, "max_tokens": 3, "extra_body": {"forced_tokens": list("é!".encode())}}
    response = client.completions.create(model="tiny", prompt="a猫b", stream=stream, **options)
    chunks = list(response) if stream else [response]
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == [0, 1, 1, 1, 2, 3, 3, 4]


def test_text_offsets_index_the_echoed_text_of_subword_tokenizers(pretrained):
    gpt2_model = build_tiny_model(tokenizer=pretrained("gpt2").variant["tokenizer"], vocab_size=50257)
    llama_model = build_tiny_model(
        tokenizer=write_llama_tokenizer("llama", add_bos_token=True), vocab_size=LLAMA_VOCAB_SIZE
    )
    with run_server({"gpt2": gpt2_model, "llama": llama_model}) as client:
        for name in ("gpt2", "llama"):
            response = client.completions.create(
                model=name, prompt="I saw 猫 today", echo=True, logprobs=0, max_tokens=0
            )
            assert response.choices[0].logprobs.text_offset[-1] == 7


def test_models_are_listed_and_retrieved(client):
    assert [(entry.id, entry.chat) for entry in client.models.list()] == [("tiny", True), ("long", False)]
    assert client.models.retrieve("long").id == "long"


def test_the_tokenizer_routes(client):
    assert json.loads(send_request(client, "/tokenize", {"prompt": "ab"})[1])["tokens"] == [97, 98]
    assert json.loads(send_request(client, "/detokenize", {"tokens": [97, 98]})[1])["prompt"] == "ab"
    assert json.loads(send_request(client, "/tokenizer_info")[1])["chat_template"] == MINIMAL_TEMPLATE


def test_metrics_count_requests(client):
    assert send_request(client, "/health")[0] == 200
    assert 'zoo_requests_total{path="/health",status="200"}' in send_request(client, "/metrics")[1]
