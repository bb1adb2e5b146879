"""The server's validation, authorization, queue, memory budget and shutdown."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import zoo
from support import build_tiny_model, raises_zoo_error, run_cli
from support.chat_templates import WEATHER_TOOL
from support.server import run_server, send_request, wait_until_metric

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
UNBOUNDED_REQUEST = {"model": "long", "prompt": "a", "max_tokens": 10**6}
LARGE_SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 70000]}}}


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_message"),
    [
        (COMPLETIONS, b"{", 400, "not valid JSON"),
        (COMPLETIONS, b"[" * 10**5, 400, "not valid JSON"),
        (COMPLETIONS, b'{"user": ' + b"[" * 200 + b"]" * 200 + b"}", 400, "levels of nesting"),
        (COMPLETIONS, {"top_p": 1.5}, 400, "top_p"),
        (COMPLETIONS, {"top_k": -2}, 400, "top_k"),
        (COMPLETIONS, {"suffix": "x"}, 400, "suffix"),
        (COMPLETIONS, {"draft": "gpt2"}, 400, "draft: it is not supported"),
        (COMPLETIONS, {"n": 17}, 400, "n: "),
        (COMPLETIONS, {"prompt": ["a"] * 129}, 400, "at most 128"),
        (COMPLETIONS, {"prompt": [256]}, 400, "the id 256"),
        (COMPLETIONS, {"prompt": "a" * 401}, 400, r"401 tokens, and the context holds 400\.$"),
        (COMPLETIONS, {"prompt": "\ud800"}, 400, "Unicode|prompt"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"999": 1}}, 400, "id 999"),
        (COMPLETIONS, {"model": "../other"}, 404, "not served"),
        (COMPLETIONS, {"response_format": LARGE_SCHEMA_FORMAT}, 400, "at most"),
        (CHAT, {"messages": MESSAGES, "tools": [{}]}, 400, "a tool must be"),
        (CHAT, {"messages": MESSAGES, "tools": [WEATHER_TOOL]}, 400, "does not support tools"),
        (CHAT, {"messages": MESSAGES, "tool_parser": "hermes"}, 400, "tool_parser: it is not supported"),
        (CHAT, {"messages": MESSAGES, "modalities": ["text", "audio"]}, 400, "modalities"),
        (CHAT, {"messages": MESSAGES, "functions": [{"name": "f"}]}, 400, "functions"),
        (CHAT, {"messages": [MESSAGES[0] | {"function_call": {"name": "f"}}]}, 400, "function_call"),
        (CHAT, {"messages": MESSAGES * 99}, 400, "context holds 400"),
        (CHAT, {"messages": MESSAGES, "model": "long"}, 400, "no chat template"),
        ("/v1/embeddings", {}, 404, "Not Found"),
        ("/playground/index.html", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_request_gets_an_error_in_openais_format(client, path, body, expected_status, expected_message):
    status, message = send_request(client, path, body)
    assert status == expected_status
    assert re.search(expected_message, message)


def test_a_large_body_is_a_413(client):
    assert send_request(client, COMPLETIONS, b"{}", {"Content-Length": str(5 * 2**20)})[0] == 413


def test_other_origins_and_host_names_are_a_403(client):
    headers = [{"Origin": "http://other.example"}, {"Host": "other.example"}, {"Origin": client.url}]
    assert [send_request(client, "/v1/models", headers=header)[0] for header in headers] == [403, 403, 200]


def test_a_seeded_request_is_unaffected_by_concurrent_and_failing_requests(client):
    def request_text(seed):
        logit_bias = {str(token_id): -1e39 for token_id in range(256)} if seed % 5 == 4 else {}
        try:
            response = client.completions.create(
                model="tiny", prompt="ab" * (seed + 1), seed=seed, logit_bias=logit_bias
            )
        except openai.BadRequestError as error:
            return error.body["message"]
        return response.choices[0].text

    with ThreadPoolExecutor(15) as pool:
        assert list(pool.map(request_text, range(15))) == [request_text(seed) for seed in range(15)]
    assert "no token" in request_text(4)


def test_a_full_queue_is_a_429_until_its_client_disconnects(client):
    with client.completions.create(**UNBOUNDED_REQUEST, n=16, stream=True) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**UNBOUNDED_REQUEST, n=16)
    wait_until_metric(client, 'zoo_sequences{model="long"} 0.0')


def test_a_client_timeout_frees_the_slot(client):
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**UNBOUNDED_REQUEST, timeout=0.3)
    wait_until_metric(client, 'zoo_busy_slots{model="long"} 0.0')


def test_a_long_prefill_does_not_stall_a_running_request():
    engine = zoo.Engine(build_tiny_model(context_length=2000))
    running_request = engine.submit("a")
    engine.step()
    engine.finish(engine.submit("b" * 1500, max_new_tokens=1))
    assert len(running_request.outputs[0].token_ids) > 10


@pytest.mark.parametrize(
    "template",
    ["{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "{{ 'a' * 10**9 }}"],
)
def test_a_template_that_exceeds_its_limits_is_a_400_and_does_not_block_other_requests(template):
    with run_server({"tiny": build_tiny_model(chat_template=template)}) as client, ThreadPoolExecutor(1) as pool:
        chat_result = pool.submit(send_request, client, CHAT, {"messages": MESSAGES})
        assert send_request(client, COMPLETIONS, {"prompt": "a", "max_tokens": 1})[0] == 200
        status, message = chat_result.result()
    assert status == 400
    assert "chat template failed" in message


def test_an_api_key_protects_every_route_but_health_and_the_playground(model):
    with run_server({"tiny": model}, api_key="secret") as client:
        paths = ("/v1/models", "/metrics", "/health", "/")
        assert [send_request(client, path)[0] for path in paths] == [401, 401, 200, 200]
        assert client.models.retrieve("tiny").id == "tiny"


def test_guards_apply_to_every_request_and_disable_logprobs(model, caplog):
    with run_server({"tiny": model}, guards=[{"type": "phrases", "phrases": ["plan"]}]) as client:
        [choice] = client.completions.create(model="tiny", prompt="the private PLAN").choices
        assert choice.finish_reason == "content_filter"
        assert client.responses.create(model="tiny", input="a plan").incomplete_details.reason == "content_filter"
        with pytest.raises(openai.BadRequestError, match="guards"):
            client.completions.create(model="tiny", prompt="a", logprobs=1)
    assert "private" not in caplog.text


def test_the_cache_budget_shortens_the_context(model):
    bytes_per_token = 2 * 2 * 32 * 4  # layers, keys and values, channels, float32
    with run_server({"tiny": model}, slots=16, cache_gb=16 * 50.5 * bytes_per_token / 1e9) as client:
        response = client.completions.create(model="tiny", prompt="a", max_tokens=99, logit_bias={"0": -100})
    assert response.usage.total_tokens == 50


def test_a_cache_budget_that_is_too_small_is_rejected(model):
    with raises_zoo_error("Increase cache_gb"):
        zoo.server_app(model, cache_gb=1e-6)


def test_tools_cannot_be_a_server_default(model):
    with raises_zoo_error("tools: cannot be a server default"):
        zoo.server_app(model, tools=[WEATHER_TOOL])


def test_a_non_loopback_address_requires_an_api_key():
    assert "set an API key" in run_cli("serve", "gpt-tiny", "--host", "0.0.0.0").stderr


def test_sigterm_finishes_the_running_requests():
    build_tiny_model(context_length=999).save("models/saved")
    command = [sys.executable, "-m", "zoo", "serve", "models/saved", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving at" in line).split()[-1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            stream = client.completions.create(
                model="saved", prompt="a", max_tokens=900, stream=True, stream_options={"include_usage": True}
            )
            next(stream)
        finally:
            server.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 900
        assert server.wait(30) in (0, -signal.SIGTERM)
