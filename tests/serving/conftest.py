import pytest

from support import build_tiny_model
from support.scripted_chat import MINIMAL_TEMPLATE, QWEN3, answer_weather_question, build_template_model, script_answers
from support.server import run_server


@pytest.fixture(scope="package")
def model():
    return build_tiny_model(chat_template=MINIMAL_TEMPLATE, context_length=400, generation={"stop_tokens": [0]})


@pytest.fixture(scope="package")
def client(model):
    """A client of a server with `model` as "tiny", and a model without a template or a length limit as "long"."""
    long_model = build_tiny_model(context_length=10**6, position="none")
    with run_server({"tiny": model, "long": long_model}, slots=4, max_queue=20) as client:
        yield client


@pytest.fixture(scope="package")
def agent_client():
    """A client of a server whose model "agent" calls the weather tool, and whose model "random" is not scripted."""
    agent = build_template_model(QWEN3, generation={"processors": [script_answers(answer_weather_question)]})
    with run_server({"agent": agent, "random": build_template_model(QWEN3)}, slots=2) as client:
        yield client
