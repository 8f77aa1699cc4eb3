"""A lane holds the jobs of one engine, or of one encoder, and advances them by a step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from einloom._errors import NotFiniteError
from einloom._server.catalogue import Catalogue, Served, ServedLanguageModel
from einloom._server.jobs import JobNews, JobOrder, ReadingJob, ReadingOrder, WritingJob
from einloom._server.refusals import RefusedError, refusal_of

J = TypeVar("J", WritingJob, ReadingJob)
_MOST_EXTRAS = 32  # answers beside the first of each job; half of what a step takes


class JobReport(NamedTuple):
    number: int  # of the job
    news: Sequence[JobNews] = ()
    is_last: bool = True
    failure: RefusedError | None = None


class ModelLane(ABC, Generic[J]):
    def __init__(self, served: Served) -> None:
        self.served = served  # the first of those that share it
        self.jobs: dict[int, J] = {}

    @property
    def name(self) -> LaneName:
        return LaneName(self.served.id, isinstance(self, EncoderLane))

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs)

    def remove(self, number: int) -> None:
        del self.jobs[number]

    @abstractmethod
    def step(self) -> list[JobReport]:
        """What concerns only one job is in its report. It raises if the model itself has failed."""


class EngineLane(ModelLane[WritingJob]):
    def __init__(self, served: ServedLanguageModel) -> None:
        super().__init__(served)
        self.engine = served.generator.engine
        self._has_departures = False  # whose pages are freed by the next step

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs) or self._has_departures

    def remove(self, number: int) -> None:
        self.jobs.pop(number).cancel()
        self._has_departures = True

    def step(self) -> list[JobReport]:
        self._share_out()
        self._has_departures = False
        self.engine.step()

        reports = []
        for number, job in list(self.jobs.items()):
            try:
                news = job.news()
            except Exception as error:
                self.remove(number)
                reports.append(JobReport(number, failure=refusal_of(error)))
                continue
            if news:
                reports.append(JobReport(number, news, job.has_ended))
            if job.has_ended:
                del self.jobs[number]
        return reports

    def _share_out(self) -> None:
        """So that no job shuts another out: while one waits for pages, all extras pause, and so give theirs up."""
        jobs = self.jobs.values()
        is_crowded = any(job.is_shut_out for job in jobs)
        room = _MOST_EXTRAS - sum(job.extras for job in jobs)
        for job in jobs:
            room -= job.submit_more(room)
            job.set_extras_aside(is_crowded)


class EncoderLane(ModelLane[ReadingJob]):
    def step(self) -> list[JobReport]:
        """Jobs take turns, so that a query does not wait for a whole corpus."""
        number = next(iter(self.jobs))
        try:
            results = self.jobs[number].next_results()
        except NotFiniteError as error:
            self.remove(number)
            return [JobReport(number, failure=refusal_of(error))]
        if not (job := self.jobs.pop(number)).has_ended:
            self.jobs[number] = job
        return [JobReport(number, [results], job.has_ended)]


class LaneName(NamedTuple):
    model: str
    reads: bool  # whole texts. A language model that embeds has a lane of each kind

    @classmethod
    def of(cls, order: JobOrder) -> LaneName:
        return cls(order.model, isinstance(order, ReadingOrder))


def lanes_of(catalogue: Catalogue) -> dict[LaneName, ModelLane[Any]]:
    """A language model and its adapters share theirs."""
    lanes: dict[LaneName, ModelLane[Any]] = {}
    of_engine: dict[object, EngineLane] = {}
    for name in catalogue.models:
        if writer := catalogue.language_models.get(name):
            lanes[LaneName(name, False)] = of_engine.setdefault(writer.generator.engine, EngineLane(writer))
        if reader := catalogue.encoders.get(name):
            lanes[LaneName(name, True)] = EncoderLane(reader)
    return lanes
