"""One request to a model, from its body to the last byte of its answer, or until its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from einloom._formats import bounded_json
from einloom._server.api.replies import ApiReply
from einloom._server.catalogue import Catalogue
from einloom._server.dispatcher import Dispatcher, Ticket
from einloom._server.jobs import ServerJob
from einloom._server.limits import MOST_BODY_BYTES, MOST_BODY_SECONDS, MOST_CONTAINERS, MOST_VALUES
from einloom._server.metrics import ServerMetrics
from einloom._server.refusals import RefusedError, refusal_of
from einloom._server.wire import KEEP_ALIVE, JsonObject, StreamEvent, event_bytes, json_response

# From a request's body to its reply, or to the whole answer if no model need run.
ReadRequest = Callable[[JsonObject, Catalogue], ApiReply[Any] | JsonObject]

_CLIENT_LEFT = 499  # as in nginx's logs
_SILENT_SECONDS = 10  # after which a stream shows that it is alive, so that no proxy drops it
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ModelEndpoint:
    def __init__(self, read: ReadRequest, catalogue: Catalogue, dispatcher: Dispatcher, metrics: ServerMetrics) -> None:
        self._read, self._catalogue, self._dispatcher, self._metrics = read, catalogue, dispatcher, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            with self._dispatcher.ticket() as ticket:  # before the body, so that the queue bounds those too
                status = await self._answer_while_wanted(request, ticket, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = refusal_of(error)
            status = refusal.status
            error.__traceback__ = error.__context__ = None  # or a circle of references would keep the body
            await refusal.response(scope["path"])(scope, receive, send)
        self._metrics.requests.labels(scope["path"], status).inc()

    async def _answer_while_wanted(self, request: Request, ticket: Ticket, send: Send) -> int:
        answering = asyncio.create_task(self._answer(await _body_of(request), request, ticket, send))
        leaving = asyncio.create_task(_until_client_leaves(request))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            return answering.result() if answering.done() else _CLIENT_LEFT
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, body: bytearray, request: Request, ticket: Ticket, send: Send) -> int:
        """Gives the status. Once a stream has begun it raises nothing, and gives the status of its error."""
        reply, job = await self._dispatcher.prepared(lambda: self._prepare(body))
        body.clear()
        if isinstance(reply, ApiReply):
            assert job is not None
            self._dispatcher.submit(ticket, job)
            if reply.is_stream:
                return await _stream(reply, ticket, send)
            while not (await _next_events(reply, ticket))[1]:
                pass
            reply = reply.whole()
        response = await asyncio.to_thread(json_response, reply)
        await response(request.scope, request.receive, send)
        return 200

    def _prepare(self, body: bytearray) -> tuple[ApiReply[Any] | JsonObject, ServerJob | None]:
        try:
            text = body.decode("utf-8-sig")
            bounded_json.check_size(text, MOST_VALUES, MOST_CONTAINERS)
            given = bounded_json.loads(text)
        except ValueError as error:
            raise RefusedError(f"the body is not usable as JSON: {error}") from None
        if not isinstance(given, dict):
            raise RefusedError("the body must be a JSON object")
        reply = self._read(given, self._catalogue)
        return reply, reply.order.job(self._catalogue) if isinstance(reply, ApiReply) else None


async def _body_of(request: Request) -> bytearray:
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        _refuse_size()
    body = bytearray()
    try:
        async with asyncio.timeout(MOST_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    _refuse_size()
    except TimeoutError:
        raise RefusedError(f"the body did not arrive within {MOST_BODY_SECONDS} s", status=408) from None
    return body


def _refuse_size() -> NoReturn:
    raise RefusedError(f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB", status=413)


async def _until_client_leaves(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _next_events(reply: ApiReply[Any], ticket: Ticket) -> tuple[list[StreamEvent], bool]:
    """Also says whether they are the last."""
    report = await ticket.reports.get()
    if report.failure:
        raise report.failure
    events = [event for news in report.news for event in reply.take(news)]
    return events + reply.closing() if report.is_last else events, report.is_last


async def _stream(reply: ApiReply[Any], ticket: Ticket, send: Send) -> int:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    status, has_ended = 200, False
    while not has_ended:
        try:
            async with asyncio.timeout(_SILENT_SECONDS):
                events, has_ended = await _next_events(reply, ticket)
            part = event_bytes(events)
        except TimeoutError:
            part = KEEP_ALIVE
        except Exception as error:
            refusal = refusal_of(error)
            part, status, has_ended = event_bytes([reply.failure(refusal)]), refusal.status, True
        if part or has_ended:
            await send({"type": "http.response.body", "body": part, "more_body": not has_ended})
    return status
