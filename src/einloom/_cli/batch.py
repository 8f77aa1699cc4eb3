"""`einloom generate --batch`: many prompts through the engine, and their results in the order of the prompts."""

from __future__ import annotations

import json
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import IO, Any

from einloom._cli.batch_file import BatchRecord, placed_values, read_record
from einloom._cli.framing import Framing
from einloom._cli.inputs import from_leader
from einloom._cli.options import ModelLoader
from einloom._distributed.job import job
from einloom._engine.answer import Completion
from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._engine.requests import Generation
from einloom._errors import DataError, Error
from einloom._terminal.progress import Advance, make_way_for_pipe, progress_bar
from einloom._terminal.text import counted, note, print_json

_MOST_WAITING = 1024  # results that wait for an earlier one, before no more prompts are begun
_MOST_KEYS_NAMED = 10


def answer_file(file: str, load_model: ModelLoader, options: Options, framing: Framing) -> None:
    ranks = job()
    # The file is read only once, so it may be a pipe, and what runs is what was checked.
    with tempfile.TemporaryFile("w+", encoding="ascii") as checked:
        own_count = _check_into(checked, file, options) if ranks.leads else 0
        total = ranks.exchange("counts the prompts", own_count)[0]
        generator = load_model.language_model()._generator
        framing = framing.fitted_to(generator.prompts, options)

        checked.seek(0)
        values = map(json.loads, from_leader(checked, "reads a prompt"))
        with progress_bar("prompt", total) as advance:
            results = _Results(advance)
            _BatchRun(generator, framing, results).run(read_record(place, value, options) for place, value in values)
    results.conclude()


def _check_into(checked: IO[str], file: str, options: Options) -> int:
    """Copies each record with its place, as a line of JSON, and gives their number."""
    count, extra_keys = 0, dict[str, None]()
    for place, value in placed_values(file):
        record = read_record(place, value, options)
        checked.write(json.dumps([place, value]) + "\n")
        count += 1
        if len(extra_keys) < _MOST_KEYS_NAMED:
            extra_keys |= dict.fromkeys(record.copied.get("extra", ()))
    if extra_keys:
        # One of them may be a misspelt option.
        named = ", ".join(f"{json.dumps(key):.60}" for key in list(extra_keys)[:_MOST_KEYS_NAMED])
        note(f'These keys are not options, and are only copied to each result\'s "extra": {named}.')
    return count


class _Results:
    """Takes results in any order, and prints each as soon as all before it have been."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._started = time.perf_counter()
        self._waiting: dict[int, dict[str, Any]] = {}  # by the record's number
        self._printed = self._tokens = self._cut = self._failed = 0
        self._first_error = ""

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= _MOST_WAITING

    def add_answer(self, number: int, record: BatchRecord, completion: Completion) -> None:
        self._tokens += len(completion.tokens)
        self._cut += completion.finish_reason == "length"
        self._add(number, record.copied | _as_json(completion))

    def add_failure(self, number: int, record: BatchRecord, error: Error) -> None:
        message = f"{record.place}: {error}"
        self._failed += 1
        self._first_error = self._first_error or message
        self._add(number, record.copied | {"error": message})

    def conclude(self) -> None:
        """Sums up on stderr, and raises if any record failed."""
        if self._cut:
            note(f'{counted(self._cut, "answer")} cut short, with the finish_reason "length"; see --max-tokens.')
        answers = counted(self._printed - self._failed, "answer")
        note(f"Wrote {answers} with {counted(self._tokens, 'token')}, at {self._speed()}.")
        if self._failed:
            raise DataError(f"{self._failed:,} of {counted(self._printed, 'prompt')} failed: {self._first_error}")

    def _add(self, number: int, result: dict[str, Any]) -> None:
        self._waiting[number] = result
        while self._printed in self._waiting:
            make_way_for_pipe()
            print_json(self._waiting.pop(self._printed))
            self._printed += 1
        failures = f", {self._failed:,} failed" if self._failed else ""
        self._advance(self._printed + len(self._waiting), self._speed() + failures)

    def _speed(self) -> str:
        return f"{self._tokens / (time.perf_counter() - self._started):.1f} tokens/s"


class _BatchRun:
    def __init__(self, generator: Generator, framing: Framing, results: _Results) -> None:
        self._generator, self._framing, self._results = generator, framing, results
        self._running: dict[Generation, tuple[int, BatchRecord]] = {}

    def run(self, records: Iterator[BatchRecord]) -> None:
        numbered = enumerate(records)
        # A round takes all the records, unless too many results pile up behind a slow one.
        for first in numbered:
            requests = self._requests(chain([first], numbered))
            with closing(self._generator.as_they_end(requests)) as ended:
                for _, request in ended:
                    self._finish(request)

    def _requests(self, numbered: Iterator[tuple[int, BatchRecord]]) -> Iterator[Generation]:
        for number, record in numbered:
            try:
                request = self._generator.begin(self._framing.framed(record.prompt), record.options)
            except Error as error:
                self._results.add_failure(number, record, error)
            else:
                self._running[request] = number, record
                yield request
            if self._results.is_full:
                return

    def _finish(self, request: Generation) -> None:
        number, record = self._running.pop(request)
        try:
            request.raise_failure()
        except Error as error:
            self._results.add_failure(number, record, error)
        else:
            self._results.add_answer(number, record, request.completion())


def _as_json(completion: Completion) -> dict[str, Any]:
    result: dict[str, Any] = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": len(completion.prompt_tokens),
        "completion_tokens": len(completion.tokens),
    }
    if completion.reasoning or completion.tool_calls or completion.content != completion.text:
        result["content"] = completion.content
    if completion.reasoning:
        result["reasoning"] = completion.reasoning
    if completion.tool_calls:
        result["tool_calls"] = completion.tool_calls
    if completion.logprobs is not None:
        result["tokens"] = completion.tokens
        result["logprobs"] = completion.logprobs.tolist()
        result["top_logprobs"] = [_finite(likeliest) for likeliest in completion.top_logprobs or ()]
    return result


def _finite(logprobs: dict[int, float]) -> dict[int, float]:
    """JSON has no -inf, which is the logprob of a token that the model rules out."""
    return {token: logprob for token, logprob in logprobs.items() if math.isfinite(logprob)}
