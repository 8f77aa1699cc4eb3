"""The life of a serving process, from when it listens until a signal ends it."""

from __future__ import annotations

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from einloom._distributed.process_group import ProcessGroup
from einloom._errors import Error
from einloom._server.app import build_app
from einloom._server.catalogue import Catalogue
from einloom._server.dispatcher import Dispatcher
from einloom._server.guard import AccessRules
from einloom._server.metrics import ServerMetrics
from einloom._server.sockets import listen
from einloom._server.worker import JobWorker

_LAST_WORDS_SECONDS = 2  # for clients to read why their answers were ended
_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep one, or they might send into one that is closing


class HttpServer(uvicorn.Server):
    """A first signal lets the running answers finish, for so many seconds. A second does not."""

    def __init__(
        self, catalogue: Catalogue, processes: ProcessGroup, rules: AccessRules, queue: int, grace: float
    ) -> None:
        worker = JobWorker(catalogue, processes)
        metrics = ServerMetrics(worker.lanes.values())
        self.dispatcher = Dispatcher(worker, metrics, queue)
        self._processes, self._grace = processes, grace
        self._signals: list[int] = []
        super().__init__(_config(build_app(catalogue, self.dispatcher, metrics, rules)))

    def serve_until_signalled(self, bound: socket.socket, on_ready: Callable[[], None]) -> None:
        listen(bound, self.config.backlog)
        self._on_ready = on_ready
        with self._processes.watching(self.dispatcher.die):
            try:
                self.run([bound])
            finally:
                self.dispatcher.stop()
            if self.dispatcher.cause_of_death is not None:
                raise Error(f"the models had stopped: {self.dispatcher.cause_of_death}")
        if signal.SIGINT in self._signals:
            raise KeyboardInterrupt

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.dispatcher.start(asyncio.get_running_loop())
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._signals.append(sig)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        closing, deadline = asyncio.create_task(super().shutdown(sockets)), loop.time() + self._grace
        while not closing.done() and loop.time() < deadline and len(self._signals) < 2:
            await asyncio.wait([closing], timeout=0.1)
        self.dispatcher.give_up()
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing


def follow(catalogue: Catalogue, processes: ProcessGroup) -> None:
    """On each rank but the first. A launcher passes signals to all, but the first says when to stop."""
    signals: list[int] = []
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.signal(kind, lambda number, _: signals.append(number))
    with processes.watching(lambda cause: None):
        JobWorker(catalogue, processes).follow()
    if signal.SIGINT in signals:  # as the first does, or it would abort the job
        raise KeyboardInterrupt


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
    )
