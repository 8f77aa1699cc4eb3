"""The one loop that runs every model, a step at a time, so that each step has all the cores.

Under MPI it runs on every rank. The first alone hears of clients and reads a clock, and tells the others each round.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from einloom._distributed.process_group import ProcessGroup
from einloom._errors import Error
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import JobOrder, ServerJob
from einloom._server.lanes import JobReport, LaneName, ModelLane, lanes_of
from einloom._server.refusals import RefusedError, fault

_Letter = tuple[int, ServerJob | None] | None  # a job arrives, or it departs, or the server stops


class _Round(NamedTuple):
    arrivals: dict[int, JobOrder]
    departures: list[int]
    lane: LaneName | None  # the one that steps


class JobWorker:
    def __init__(self, catalogue: Catalogue, processes: ProcessGroup) -> None:
        self._catalogue, self._processes = catalogue, processes
        self.lanes = lanes_of(catalogue)
        self._seconds_used = dict.fromkeys(self.lanes.values(), 0.0)
        self._inbox: SimpleQueue[_Letter] = SimpleQueue()

    def submit(self, number: int, job: ServerJob) -> None:
        """This and the next two are for other threads."""
        self._inbox.put((number, job))

    def cancel(self, number: int) -> None:
        self._inbox.put((number, None))

    def stop(self) -> None:
        self._inbox.put(None)

    def lead(self, deliver: Callable[[list[JobReport]], None]) -> None:
        """Until it is stopped, or a model has failed for good."""
        while (mail := self._take_mail()) is not None:
            arrivals, departures = mail
            self._admit(arrivals, departures)
            lane = self._least_served()
            orders = {number: job.order for number, job in arrivals.items()}
            self._announce(_Round(orders, departures, lane.name if lane else None))
            reports = self._drop_unmade(orders, {})
            if lane and lane.is_busy:
                reports += self._timed_step(lane)
            if reports:
                deliver(reports)
        self._announce(None)

    def follow(self) -> None:
        while (told := self._announce(None)) is not None:
            arrivals: dict[int, ServerJob] = {}
            unmade = {}
            for number, order in told.arrivals.items():
                try:
                    arrivals[number] = order.job(self._catalogue)
                except Error as error:  # a grammar that has just kept within its time on the first rank, but not here
                    unmade[number] = str(error)
            self._admit(arrivals, told.departures)
            self._drop_unmade(told.arrivals, unmade)
            if told.lane is not None and self.lanes[told.lane].is_busy:
                self.lanes[told.lane].step()

    def _announce(self, own: _Round | None) -> _Round | None:
        return self._processes.exchange("serves", own)[0]

    def _take_mail(self) -> tuple[dict[int, ServerJob], list[int]] | None:
        """Waits for some if there is nothing to do. None once it is to stop."""
        arrivals: dict[int, ServerJob] = {}
        departures: list[int] = []
        is_idle = not any(lane.is_busy for lane in self._seconds_used)
        while (is_idle and not (arrivals or departures)) or not self._inbox.empty():
            if (letter := self._inbox.get()) is None:
                return None
            number, job = letter
            if job is None:
                departures.append(number)
            else:
                arrivals[number] = job
        return arrivals, departures

    def _admit(self, arrivals: dict[int, ServerJob], departures: list[int]) -> None:
        for number, job in arrivals.items():
            lane = self.lanes[LaneName.of(job.order)]
            if not lane.is_busy:  # it has saved up no time by being idle
                self._seconds_used[lane] = self._seconds_used[self._least_served() or lane]
            lane.jobs[number] = job
        for number in departures:
            self._remove(number)

    def _remove(self, number: int) -> None:
        for lane in self._seconds_used:
            if number in lane.jobs:
                lane.remove(number)

    def _drop_unmade(self, arrivals: dict[int, JobOrder], own_causes: dict[int, str]) -> list[JobReport]:
        """The jobs that any rank could not make."""
        by_rank = self._processes.exchange("admits jobs", own_causes) if arrivals else []
        causes = {number: cause for of_rank in by_rank for number, cause in of_rank.items()}
        for number in causes:
            self._remove(number)
        return [JobReport(number, failure=RefusedError(cause)) for number, cause in causes.items()]

    def _least_served(self) -> ModelLane[Any] | None:
        """Busy models share the time equally, however long each one's steps are."""
        busy = [lane for lane in self._seconds_used if lane.is_busy]
        return min(busy, key=self._seconds_used.__getitem__, default=None)

    def _timed_step(self, lane: ModelLane[Any]) -> list[JobReport]:
        started = time.perf_counter()
        try:
            return lane.step()
        except Exception as error:
            if self._processes.is_distributed:  # the ranks may no longer agree on anything
                raise
            return self._recover(lane, error)
        finally:
            self._seconds_used[lane] += time.perf_counter() - started

    def _recover(self, lane: ModelLane[Any], error: Exception) -> list[JobReport]:
        """A step may fail for what was in it, as for want of memory. The model has failed if it fails again alone."""
        failure, numbers = fault(error), list(lane.jobs)
        for number in numbers:
            lane.remove(number)
        lane.served.try_out()
        return [JobReport(number, failure=failure) for number in numbers]
