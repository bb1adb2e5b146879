"""Runs the requests of a reply on a worker, and sends the result whole or as a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HTTPRequest

from zoo.serving.api_error import APIError, convert_to_api_error
from zoo.serving.metrics import Metrics
from zoo.serving.reply import JSONObject, Reply
from zoo.serving.worker import Worker


async def wait_for_body(http_request: HTTPRequest, worker: Worker, reply: Reply, metrics: Metrics) -> JSONObject:
    """Run the requests of `reply` to their end, and return its body. They are cancelled if the client disconnects."""

    async def run_to_completion() -> None:
        async with aclosing(_iterate_steps(worker, reply, metrics)) as steps:
            async for _ in steps:
                pass

    generation = asyncio.ensure_future(run_to_completion())
    disconnect = asyncio.ensure_future(http_request.receive())
    try:
        await asyncio.wait([generation, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not generation.done():
            raise APIError(499, "the client disconnected.")
        generation.result()
        return await run_in_threadpool(reply.build_body)
    finally:
        generation.cancel()
        disconnect.cancel()


async def stream_events(worker: Worker, reply: Reply, metrics: Metrics) -> AsyncIterator[str]:
    """Run the requests of `reply`, and yield its server-sent events."""
    try:
        async with aclosing(_iterate_steps(worker, reply, metrics)) as steps:
            async for _ in steps:
                if events := "".join(reply.iterate_new_events()):
                    yield events
    except Exception as error:  # the status line has been sent, so the error becomes an event
        yield reply.format_error_event(convert_to_api_error(error))
        return
    yield "".join(reply.iterate_final_events())


async def _iterate_steps(worker: Worker, reply: Reply, metrics: Metrics) -> AsyncGenerator[None]:
    """Yield whenever the requests have advanced, for the last time when all are done. Raise a request's error."""
    start_time = time.monotonic()
    has_first_token = False
    is_done = False
    try:
        with worker.run_requests(reply.requests) as progress_event:
            while not is_done:
                await progress_event.wait()
                progress_event.clear()
                is_done = all(request.done for request in reply.requests)
                for request in reply.requests:
                    if request.error is not None:
                        raise request.error
                if not has_first_token and reply.count_completion_tokens():
                    has_first_token = True
                    metrics.time_to_first_token.labels(reply.model_name).observe(time.monotonic() - start_time)
                yield
    finally:
        metrics.tokens.labels(reply.model_name, "prompt").inc(reply.count_prompt_tokens())
        metrics.tokens.labels(reply.model_name, "completion").inc(reply.count_completion_tokens())
