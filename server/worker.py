"""The one thread that uses the engine, and the requests that wait for it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mobilize.chat.chat import ChatEngine
from mobilize.server.answers import Update, answer
from mobilize.server.errors import ApiError
from mobilize.server.questions import Question


class Ticket:
    """A request's place in the queue. It carries the updates from the worker to the event loop."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        self.cancel = threading.Event()
        self.arrived_at = time.monotonic()
        self.queued_s = 0.0
        self._loop = asyncio.get_running_loop()
        self._updates = asyncio.Queue[Update | Exception | None]()

    def put(self, update: Update | Exception | None) -> None:
        """Passes an update or an error to the event loop, from any thread. None ends the request."""
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def next(self) -> Update | None:
        if isinstance(update := await self._updates.get(), Exception):
            raise update
        return update


class Worker:
    """Answers requests in order on its own thread, inside a `with` block. `limit` may wait behind the one that runs."""

    def __init__(self, engine: ChatEngine, limit: int) -> None:
        self.engine, self._limit = engine, limit
        self._waiting: deque[Ticket] = deque()
        self._running: Ticket | None = None
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="mobilize-model", daemon=True)

    def __enter__(self) -> "Worker":
        self.engine.template.shows_tools  # noqa: B018  cached now; later, only the worker's thread may use the engine
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.join()

    def stop(self) -> None:
        """End every request with an error, and take no more."""
        with self._changed:
            self._stopping = True
            for ticket in filter(None, [self._running, *self._waiting]):
                ticket.put(_stopped())
                self.withdraw(ticket)
            self._changed.notify()

    def submit(self, questions: Sequence[Question]) -> Ticket:
        with self._changed:
            if self._stopping:
                raise _stopped()
            if len(self._waiting) + bool(self._running and not self._running.cancel.is_set()) > self._limit:
                message = f"The queue is full, at {self._limit}. Send fewer at once, or serve with a larger --queue."
                raise ApiError(429, message, code="queue_full")
            self._waiting.append(ticket := Ticket(questions))
            self._changed.notify()
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        """Stop the model if it is answering this request, or else free the request's place."""
        with self._changed, suppress(ValueError):
            ticket.cancel.set()
            self._waiting.remove(ticket)

    def _work(self) -> None:
        while ticket := self._take():
            ticket.queued_s = time.monotonic() - ticket.arrived_at
            ending = None
            try:
                for update in answer(self.engine, ticket.questions, ticket.cancel):
                    ticket.put(update)
            except Exception as error:
                ending = ApiError.of(error)
            with self._changed:
                self._running = None  # before the client hears that its reply has ended, and sends another request
            ticket.put(ending)

    def _take(self) -> Ticket | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._stopping)
            self._running = None if self._stopping else self._waiting.popleft()
            return self._running


def _stopped() -> ApiError:
    return ApiError(503, "The server is stopping.", code="server_stopping")
