"""Runs one model's engine in a dedicated thread."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

from zoo.generation.engine import Engine
from zoo.generation.request import Request
from zoo.hardware import release_threads
from zoo.pretrained.model import Model
from zoo.serving.api_error import APIError


class Command(NamedTuple):
    """Tells the engine thread to add `requests`, or to cancel them if `progress_event` is None."""

    requests: list[Request]
    progress_event: asyncio.Event | None


class Worker:
    """Owns an engine. Handlers read a request's append-only outputs directly, and are notified after each step.

    Args:
        model: The model to run.
        slot_count: How many sequences run at once.
        context_length: The maximum length of a sequence.
        max_queue: How many further sequences may wait.
    """

    def __init__(self, model: Model, *, slot_count: int, context_length: int, max_queue: int) -> None:
        self.model = model
        self.context_length = context_length
        self._slot_count = slot_count
        self._max_queue = max_queue
        self._engine = self._create_engine()
        self._sequence_count = 0
        self._commands = SimpleQueue[Command | None]()
        self._progress_events: dict[Request, asyncio.Event] = {}  # of the unfinished requests

    def start_thread(self) -> None:
        """Start the engine thread. It must be called from the server's event loop."""
        release_threads()  # the thread pool that loading the model started
        threading.Thread(target=self._run_engine, args=(asyncio.get_running_loop(),), daemon=True).start()

    def stop_thread(self) -> None:
        """Tell the engine thread to exit."""
        self._commands.put(None)

    def count_sequences(self) -> int:
        """Return the number of sequences that are running or waiting."""
        return self._sequence_count

    def count_active_slots(self) -> int:
        """Return the number of KV cache slots in use."""
        return self._engine.active_slot_count

    def check_capacity(self, sequence_count: int) -> None:
        """Raise a 429 if `sequence_count` further sequences would overflow the queue."""
        if self._sequence_count and self._sequence_count + sequence_count > self._slot_count + self._max_queue:
            raise APIError(429, "the server's queue is full. Try again shortly.", code="queue_full")

    @contextmanager
    def run_requests(self, requests: list[Request]) -> Iterator[asyncio.Event]:
        """Submit `requests`, and yield an event that is set whenever they advance. Exiting cancels them."""
        progress_event = asyncio.Event()
        sequence_count = sum(len(request.outputs) for request in requests)
        self._sequence_count += sequence_count
        self._commands.put(Command(requests, progress_event))
        try:
            yield progress_event
        finally:
            self._sequence_count -= sequence_count
            self._commands.put(Command(requests, None))

    def _create_engine(self) -> Engine:
        return Engine(self.model, self._slot_count, frozen_model=True, max_length=self.context_length)

    def _run_engine(self, event_loop: asyncio.AbstractEventLoop) -> None:
        while True:
            while not self._progress_events or not self._commands.empty():
                command = self._commands.get()
                if command is None:
                    return
                self._execute_command(command)
            advanced_requests = self._run_step()
            pending = self._progress_events.items()
            events = {event for request, event in pending if request in advanced_requests or request.done}
            self._progress_events = {request: event for request, event in pending if not request.done}
            event_loop.call_soon_threadsafe(_set_events, events)

    def _run_step(self) -> set[Request]:
        """Run one engine step, and return the requests that it advanced."""
        try:
            return self._engine.step()
        except (
            Exception
        ) as error:  # the KV cache is now inconsistent, so every request fails and the engine is replaced
            logging.getLogger("zoo").exception("A forward pass failed.")
            for request in self._progress_events:
                request.error = error
            self._engine = self._create_engine()
            return set()

    def _execute_command(self, command: Command) -> None:
        for request in command.requests:
            if command.progress_event is None:
                if self._progress_events.pop(request, None):
                    self._engine.cancel(request)
                continue
            self._progress_events[request] = command.progress_event
            try:
                self._engine.add_request(request)
            except Exception as error:  # the request's handler reports it, and this thread continues
                request.error = error


def _set_events(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
