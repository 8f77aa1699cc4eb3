"""64 clients for five minutes, of which some leave early. Each answer must have the bits that it has alone."""

from __future__ import annotations

import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import files, servers
from benchmarks.harness import MODEL, Comparison, megabytes

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_CLIENTS, _MINUTES, _CASES, _SHARE_THAT_LEAVES = 64, 5, 300, 0.2
_CACHE = "150MB"  # too small for all the cases, so that pages are evicted throughout
_SYSTEMS = ("You answer in one sentence.", "You are a weaver, and speak of looms and thread wherever you can. " * 4)
_SCHEMA = {"type": "object", "properties": {"answer": {"type": "string", "maxLength": 60}}, "required": ["answer"]}


class _Case(NamedTuple):
    route: str
    body: dict


def _case(number: int) -> _Case:
    chance = random.Random(number)
    question = f"Tell me about the year {1700 + number}. " * chance.randint(1, 3)
    if number % 10 == 0:
        return _Case("/v1/embeddings", {"input": [question * count for count in range(1, 5)]})
    messages = [{"role": "system", "content": chance.choice(_SYSTEMS)}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": chance.randint(8, 64), "logprobs": True, "stream": number % 2 == 1}
    body |= {"temperature": chance.choice([0, 0.8]), "seed": number, "n": chance.choice([1, 1, 1, 2])}
    if number % 7 == 0:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    return _Case("/v1/chat/completions", body)


def _bits(http: httpx2.Client, case: _Case, patience: float = 600) -> object:
    """A client with little patience leaves before its answer begins, or in the middle of a stream."""
    deadline = time.monotonic() + patience
    with http.stream("POST", case.route, json=case.body, timeout=httpx2.Timeout(600, read=patience)) as response:
        response.raise_for_status()
        parts = []
        for line in response.iter_lines():
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("it has waited enough")
            if line.startswith(("{", "data: {")):
                parts.append(json.loads(line.removeprefix("data: ")))
    if case.route == "/v1/embeddings":
        return parts[0]["data"]
    choices = sorted((choice for part in parts for choice in part["choices"]), key=lambda choice: choice["index"])
    text = "".join((choice.get("delta") or choice.get("message") or {}).get("content", "") for choice in choices)
    return text, [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]


def _metric(http: httpx2.Client, name: str) -> float:
    families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def compare() -> Iterator[Comparison | str]:
    cases = list(map(_case, range(_CASES)))
    with servers.einloom(files.mixed(MODEL, "Q4_K_M"), _ENCODER, "--cache-size", _CACHE) as (http, _):
        alone = [_bits(http, case) for case in cases]
        end = time.monotonic() + 60 * _MINUTES

        def client(seed: int) -> Counter[str]:
            chance, outcomes = random.Random(seed), Counter()
            while time.monotonic() < end:
                number, leaves = chance.randrange(_CASES), chance.random() < _SHARE_THAT_LEAVES
                try:
                    got = _bits(http, cases[number], chance.uniform(0.01, 5)) if leaves else _bits(http, cases[number])
                except httpx2.ReadTimeout:
                    assert leaves, "a request has hung"
                    outcomes["left"] += 1
                else:
                    assert got == alone[number], f"case {number} has other bits in a crowd"
                    outcomes["answered"] += 1
            return outcomes

        with ThreadPoolExecutor(_CLIENTS) as pool:
            outcomes, memory = pool.map(client, range(_CLIENTS)), []
            for _ in range(_MINUTES):
                time.sleep(60)
                memory.append(_metric(http, "process_resident_memory_bytes"))
            total = sum(outcomes, Counter())
        time.sleep(1)
        assert _metric(http, "einloom_cache_held_tokens") == _metric(http, "einloom_requests_running") == 0
    work = f"{total['answered']:,} answered and {total['left']:,} left; memory after {_MINUTES} minutes"
    yield Comparison(work, "after one", memory[-1:], memory[:1], megabytes, None)
    yield f"| memory by minute | {', '.join(map(megabytes, memory))} | | | | |"
