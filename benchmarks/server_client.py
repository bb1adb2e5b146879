"""Starts a server on loopback, and streams completions from it."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from typing import NamedTuple

ZOO_SERVE = [sys.executable, "-m", "zoo", "serve"]


class StreamResult(NamedTuple):
    status: int
    text: str
    first_token_seconds: float | None


@contextlib.contextmanager
def start_server(*command):
    """Start a server on a free port, wait until it answers, and yield its process and its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError):
                    if asyncio.run(stream_completion(port, "a", 1)).status == 200:
                        break
                time.sleep(0.2)
            yield process, port
        finally:
            process.kill()


async def post_completion(port, body, delay_seconds=0.0):
    """Send a request over a raw connection, because a full client would use much of a small machine's CPU time."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    header = f"POST /v1/completions HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
    writer.write(header.encode() + content[:1])
    await asyncio.sleep(delay_seconds)
    writer.write(content[1:])
    status_line = await reader.readline()
    return int(status_line.split()[1]), reader, writer


async def stream_completion(port, prompt, max_tokens, **parameters):
    start_time = time.perf_counter()
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True, "temperature": 0}
    status, reader, writer = await post_completion(port, body | parameters)
    text = ""
    first_token_seconds = None
    async for line in reader:
        if line.startswith(b"data: {"):
            first_token_seconds = first_token_seconds or time.perf_counter() - start_time
            text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
    writer.close()
    return StreamResult(status, text, first_token_seconds)
