"""The routes. All that runs here is on the event loop, and never waits for the model."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mobilize.server.bodies import ChatBody, CompletionBody
from mobilize.server.documents import Completion, Document, Reply
from mobilize.server.errors import ApiError
from mobilize.server.questions import chat_questions, completion_questions
from mobilize.server.recent_items import RecentItems
from mobilize.server.response_events import ResponseReply
from mobilize.server.response_input import ResponseBody
from mobilize.server.worker import Ticket, Worker

AnyBody = ChatBody | CompletionBody | ResponseBody

MAX_BODY_BYTES = 2_000_000  # a context of 128k tokens is about 0.5 MB of English, or 1.2 MB of escaped Chinese
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Service:
    """The server's routes and what they share. `name` is the model's id, and `log` gets a line for each request."""

    worker: Worker
    name: str
    drop_oldest: bool
    log: Callable[[str], None]
    created: int = field(default_factory=lambda: int(time.time()))
    recent: RecentItems = field(default_factory=RecentItems)

    def app(self) -> Starlette:
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", _Completions(self, ChatBody), methods=["POST"]),
            Route("/v1/completions", _Completions(self, CompletionBody), methods=["POST"]),
            Route("/v1/responses", _Completions(self, ResponseBody), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_route, ApiError: _refused})

    async def _models(self, request: Request) -> Response:
        engine = self.worker.engine
        model = {"id": self.name, "object": "model", "created": self.created, "owned_by": "mobilize"}
        model |= {"max_model_len": engine.context, "device": engine.device or "local", "backend": engine.backend}
        self.require_model(name := request.path_params.get("name") or None)
        return JSONResponse(model if name else {"object": "list", "data": [model]})

    def submit(self, body: AnyBody) -> tuple[Ticket, Reply]:
        """Queue a request. Returns its ticket, and what turns the ticket's updates into its kind of reply."""
        self.require_model(body.model)
        worker, engine = self.worker, self.worker.engine
        if isinstance(body, ResponseBody):
            drop_oldest = self.drop_oldest or body.truncation == "auto"
            ticket = worker.submit(chat_questions(body.as_chat(self.recent), engine, drop_oldest))
            return ticket, ResponseReply(engine, self.name, ticket, body, self.recent)
        if isinstance(body, ChatBody):
            ticket = worker.submit(chat_questions(body, engine, self.drop_oldest))
        else:
            ticket = worker.submit(completion_questions(body))
        return ticket, Completion(engine, self.name, ticket, body)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has the model `{self.name}`, and not `{name:.200}`. --name serves it as another."
            raise ApiError(404, message, "model", "model_not_found")


@dataclass(frozen=True)
class _Completions:
    """The endpoint of a POST route. It is raw ASGI, so that it hears a client leave even before the response starts."""

    service: Service
    kind: type[AnyBody]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        user = ""
        try:
            body = self.kind.read(await _content(request))
            user = f" for {body.user:.64}" * bool(body.user)
            outcome = await self._answer(body, request, send)
        except ClientDisconnect:
            outcome = "the client went away"
        except Exception as error:
            refusal = ApiError.of(error)
            outcome = f"{refusal.status} {refusal}"
            await refusal.response()(scope, receive, send)
        self.service.log(f"{request.url.path}{user}: {outcome}")

    async def _answer(self, body: AnyBody, request: Request, send: Send) -> str:
        ticket, reply = self.service.submit(body)
        watch = asyncio.create_task(_watch(request.receive, ticket))
        try:
            events = _events(ticket, reply)
            if body.stream:
                return await _stream(events, reply, send) or reply.summary()
            async for _ in events:
                pass
            await JSONResponse(reply.whole())(request.scope, request.receive, send)
            return reply.summary()
        finally:
            watch.cancel()
            self.service.worker.withdraw(ticket)


async def _content(request: Request) -> bytes:
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            message = f"The request's body is larger than {MAX_BODY_BYTES:,} bytes, which is the limit."
            raise ApiError(413, message, code="body_too_large")
    return bytes(content)


async def _watch(receive: Receive, ticket: Ticket) -> None:
    """Waits for the client to disconnect, and then ends the request with that error."""
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.put(ClientDisconnect())


async def _events(ticket: Ticket, reply: Reply) -> AsyncIterator[Document]:
    while update := await ticket.next():
        for event in reply.add(update):
            yield event


async def _stream(events: AsyncIterator[Document], reply: Reply, send: Send) -> str | None:
    """Sends server-sent events. Returns any failure that ended the stream; one before the first event is raised."""

    async def write(text: str, last: bool = False) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await write(reply.event(first))
        async for event in events:
            await write(reply.event(event))
    except ApiError as error:
        await write(reply.ending(error), last=True)
        return f"{error.status} {error}"
    await write(reply.ending(None), last=True)
    return None


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(
        error.status_code,
        f"This server has no {request.method} {request.scope['path']:.200}. It has GET /v1/models, and POST "
        "/v1/chat/completions, /v1/responses and /v1/completions.",
    ).response()


def _refused(_: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
