"""Runs the server on a loopback port, in a thread."""

import contextlib
import json
import socket
import threading
import time
import urllib.error
import urllib.request

import openai
import uvicorn

import zoo

SHUTDOWN_TIMEOUT_SECONDS = 20
METRIC_TIMEOUT_SECONDS = 20


@contextlib.contextmanager
def run_server(models, **options):
    """Yield an `openai` client of the server, with the server's root URL as `url`."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(zoo.server_app(models, **options), log_level="warning"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with openai.OpenAI(base_url=f"{url}/v1", api_key=options.get("api_key", "none"), max_retries=0) as client:
            client.url = url
            yield client
    finally:
        server.should_exit = True
        thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def send_request(client, path, body=None, headers=None):
    """Send `body`, as bytes or a JSON value, without the API key. Return the status and the text or error message."""
    content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(client.url + path, content, headers or {})) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]["message"]


def wait_until_metric(client, expected_line):
    deadline = time.monotonic() + METRIC_TIMEOUT_SECONDS
    while expected_line not in send_request(client, "/metrics")[1]:
        assert time.monotonic() < deadline, f"/metrics has no line {expected_line}"
        time.sleep(0.05)
