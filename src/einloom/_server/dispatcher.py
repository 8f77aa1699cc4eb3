"""The event loop's side of the worker: who may queue, what has been heard of each job, and whether all is well."""

from __future__ import annotations

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from einloom._errors import Error
from einloom._server.jobs import ServerJob
from einloom._server.lanes import JobReport
from einloom._server.metrics import JobMeter, ServerMetrics
from einloom._server.refusals import RefusedError, fault
from einloom._server.worker import JobWorker

T = TypeVar("T")
_PREPARING_THREADS = 8  # a template or a grammar may keep one waiting for seconds


class Ticket:
    """One request's place in the queue. Its reports pile up until they are read, so a slow client holds up nobody."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.meter = JobMeter()
        self.reports: asyncio.Queue[JobReport] = asyncio.Queue()


class Dispatcher:
    """Only `start`, `stop` and `die` are for other threads than the event loop's."""

    def __init__(self, worker: JobWorker, metrics: ServerMetrics, most_requests: int) -> None:
        self._worker, self._metrics, self._most_requests = worker, metrics, most_requests
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}  # until a job has ended, although its client may still be reading
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "einloom-prepare")
        self._thread = threading.Thread(target=self._work, name="einloom-models", daemon=True)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_stopping = False
        self.cause_of_death: str | None = None
        metrics.count_queue_by(lambda: [ticket.meter for ticket in self._tickets.values()])

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step that is running, unless that can never end."""
        self._preparing.shutdown(wait=False, cancel_futures=True)
        self._worker.stop()
        while self._thread.is_alive() and self.cause_of_death is None:
            self._thread.join(0.1)

    def die(self, cause: str) -> None:
        self.cause_of_death = self.cause_of_death or cause
        self._call_soon(self._fail_all)

    def give_up(self) -> None:
        """The server will not wait any longer for the answers that are running."""
        self._is_stopping = True
        self._fail_all()

    def require_health(self) -> None:
        if trouble := self._trouble():
            raise trouble

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """Its job is cancelled on the way out."""
        self.require_health()
        if len(self._tickets) >= self._most_requests:
            message = f"the server has its limit of {self._most_requests} requests in hand; try again soon"
            raise RefusedError(message, status=429, code="rate_limit_exceeded")
        ticket = Ticket(next(self._numbers))
        self._tickets[ticket.number] = ticket
        try:
            yield ticket
        finally:
            if self._tickets.pop(ticket.number, None):
                self._worker.cancel(ticket.number)

    async def prepared(self, prepare: Callable[[], T]) -> T:
        """Tokenising and compiling grammars hold up neither the event loop nor the models."""
        return await asyncio.get_running_loop().run_in_executor(self._preparing, prepare)

    def submit(self, ticket: Ticket, job: ServerJob) -> None:
        self.require_health()
        self._metrics.begin(ticket.meter, job.order)
        self._worker.submit(ticket.number, job)

    def _work(self) -> None:
        try:
            self._worker.lead(lambda reports: self._call_soon(lambda: self._deliver(reports)))
        except BaseException as error:
            self.die(str(error) if isinstance(error, Error) else fault(error).message)

    def _call_soon(self, action: Callable[[], None]) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is listening
                self._loop.call_soon_threadsafe(action)

    def _deliver(self, reports: list[JobReport]) -> None:
        for report in reports:
            if ticket := self._tickets.get(report.number):
                self._metrics.note(ticket.meter, report.news)
                ticket.reports.put_nowait(report)
                if report.is_last:
                    del self._tickets[report.number]

    def _fail_all(self) -> None:
        for number in self._tickets:
            self._worker.cancel(number)
        self._deliver([JobReport(number, failure=self._trouble()) for number in self._tickets])

    def _trouble(self) -> RefusedError | None:
        if self.cause_of_death is not None:
            return RefusedError(f"the models have stopped, so restart the server: {self.cause_of_death}", status=503)
        return RefusedError("the server is shutting down", status=503) if self._is_stopping else None
