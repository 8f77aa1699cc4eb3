"""What /metrics shows."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from einloom._ops.paged import PAGE
from einloom._server.catalogue import ServedLanguageModel
from einloom._server.jobs import AnswerNews, JobNews, JobOrder, ReadingOrder
from einloom._server.lanes import ModelLane

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_RATES = (0.5, 1, 2, 3, 5, 7.5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500, 1000)


class JobMeter:
    def __init__(self) -> None:
        self.arrived_at = time.monotonic()
        self.order: JobOrder | None = None
        self.has_begun = False
        self.began_at: dict[int, float] = {}  # by answer
        self.later_tokens: dict[int, int] = {}  # than those with which it began


class ServerMetrics:
    def __init__(self, lanes: Iterable[ModelLane[Any]]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        served = dict.fromkeys(lanes)
        registry.register(_Engines([lane.served for lane in served if isinstance(lane.served, ServedLanguageModel)]))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"einloom_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"einloom_{name}", meaning, ["model"], registry=registry, buckets=buckets)

        self.requests = counter("requests", "Requests that have ended; 499 if the client left.", "route", "status")
        self._waiting = Gauge("einloom_requests_waiting", "In the queue, with no result yet.", registry=registry)
        self._running = Gauge("einloom_requests_running", "With their first token or vectors.", registry=registry)
        self._prompt_tokens = counter("prompt_tokens", "Of prompts and of texts to embed or rerank.", "model")
        self._cached_tokens = counter("cached_tokens", "Those of the prompts that were cache hits.", "model")
        self._generated_tokens = counter("generated_tokens", "Of answers.", "model")
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival.", _SECONDS)
        self._speed = histogram("tokens_per_second", "Of each answer, after its first token.", _RATES)

    def count_queue_by(self, meters: Callable[[], list[JobMeter]]) -> None:
        self._waiting.set_function(lambda: sum(not meter.has_begun for meter in meters()))
        self._running.set_function(lambda: sum(meter.has_begun for meter in meters()))

    def begin(self, meter: JobMeter, order: JobOrder) -> None:
        meter.order = order
        if isinstance(order, ReadingOrder):
            self._prompt_tokens.labels(order.model).inc(order.tokens)

    def note(self, meter: JobMeter, all_news: Sequence[JobNews]) -> None:
        for news in all_news:
            if isinstance(news, AnswerNews):
                self._note_answer(meter, news)
            meter.has_begun = True

    def _note_answer(self, meter: JobMeter, news: AnswerNews) -> None:
        order, now = meter.order, time.monotonic()
        assert order is not None and not isinstance(order, ReadingOrder)
        self._generated_tokens.labels(order.model).inc(news.new_tokens)
        if not meter.has_begun:
            self._first_token.labels(order.model).observe(now - meter.arrived_at)
        if news.choice not in meter.began_at:
            meter.began_at[news.choice], meter.later_tokens[news.choice] = now, 0
            self._prompt_tokens.labels(order.model).inc(len(order.prompts[news.choice // order.samples].ids))
            self._cached_tokens.labels(order.model).inc(news.cached_tokens)
            return
        meter.later_tokens[news.choice] += news.new_tokens
        if news.end and (seconds := now - meter.began_at[news.choice]) > 0 and meter.later_tokens[news.choice]:
            self._speed.labels(order.model).observe(meter.later_tokens[news.choice] / seconds)


class _Engines(Collector):
    """An adapter's figures are among those of its model."""

    def __init__(self, models: Sequence[ServedLanguageModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        by_model = ["model"]
        capacity = GaugeMetricFamily("einloom_cache_capacity_tokens", "What the KV cache can hold.", labels=by_model)
        held = GaugeMetricFamily("einloom_cache_held_tokens", "Held by running requests.", labels=by_model)
        idle = GaugeMetricFamily("einloom_cache_idle_tokens", "Kept for later prompts.", labels=by_model)
        usage = GaugeMetricFamily("einloom_cache_usage_ratio", "At 1, new requests wait.", labels=by_model)
        drafted = CounterMetricFamily("einloom_draft_tokens", "Drafted tokens that were checked.", labels=by_model)
        accepted = CounterMetricFamily("einloom_accepted_draft_tokens", "Those that were right.", labels=by_model)
        for served in self._models:
            activity = served.generator.engine.activity
            capacity.add_metric([served.id], served.model._cache.pages * PAGE)
            held.add_metric([served.id], activity.held_pages * PAGE)
            idle.add_metric([served.id], activity.idle_pages * PAGE)
            usage.add_metric([served.id], activity.usage)
            drafted.add_metric([served.id], activity.drafted)
            accepted.add_metric([served.id], activity.accepted)
        yield from (capacity, held, idle, usage, drafted, accepted)
