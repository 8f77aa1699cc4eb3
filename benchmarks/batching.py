"""The engine on SmolLM2-1.7B Q4_K_M: what batches, drafts and its cache gain."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import einloom as el
from benchmarks import files, harness, llama
from benchmarks.harness import HEADLINE_MODEL, MODEL, Comparison, interleave, milliseconds, new_prompt, rate, seconds

_STREAMS, _TOKENS, _PREFIX = 8, 32, 2000
_CODE = inspect.getsource(harness.interleave) + "\n\n" + inspect.getsource(harness.peak_memory)
_EDIT = f"```python\n{_CODE}```\nRepeat this code exactly, but rename the variable `results` to `timings`."
_PROSE = ("Write a story about a lighthouse keeper.", "Why did the Roman Republic fall?", "Describe a city at dawn.")
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "life_story": {"type": "string"}}
_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
    "minItems": 9,
}


def _chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _generating(model, ids: list[int], count: int) -> float:
    return seconds(lambda: model.generate(ids, count, ignore_eos=True))


def streams() -> Iterator[Comparison]:
    """Seconds for each token. Each stream is read by a thread of its own."""
    path = files.mixed(HEADLINE_MODEL, "Q4_K_M")
    # Agreement is checked on one prompt. Among eight, llama.cpp's own rounding of this mix reaches the check's limit.
    with llama.opened(path) as (model, _), closing(llama.Peer(path, 256, _STREAMS)) as peer:

        def ours(count: int) -> float:
            def read(_: int) -> str:
                return "".join(model.stream(new_prompt(1), 2 * _TOKENS, ignore_eos=True))

            with ThreadPoolExecutor(count) as pool:
                return seconds(lambda: list(pool.map(read, range(count)))) / (count * 2 * _TOKENS)

        def theirs() -> float:
            prompts = [new_prompt(1) for _ in range(_STREAMS)]
            return seconds(lambda: peer.generate_rows(prompts, 2 * _TOKENS)) / (_STREAMS * 2 * _TOKENS)

        work, show = f"{_STREAMS} streams", rate(1, "tok/s")
        yield Comparison(work, "one stream", *interleave(partial(ours, _STREAMS), partial(ours, 1), 7), show, 4)
        yield Comparison(work, f"llama.cpp with {_STREAMS}", *interleave(partial(ours, _STREAMS), theirs, 5), show, 2)


def _per_token(model, prompt: object, count: int, **options: object) -> float:
    """From the first piece of text on."""
    pieces = model.stream(prompt, count, ignore_eos=True, **options)
    next(pieces)
    start = time.perf_counter()
    list(pieces)
    return (time.perf_counter() - start) / (count - 1)


def drafts() -> Iterator[Comparison]:
    path = files.mixed(HEADLINE_MODEL, "Q4_K_M")
    by_default, plain = el.models.load(path), el.models.load(path, speculate=False)

    with_a_model = el.models.load(path, speculate=files.mixed(MODEL, "Q4_K_M"))

    def compared(
        work: str, drafting, questions: tuple[str, ...], count: int, goal: float | None, rounds: int
    ) -> Comparison:
        def side(model) -> Callable[[], float]:
            turns = iter(questions * (rounds + 1))
            return lambda: _per_token(model, _chat(next(turns)), count)

        chats = list(map(_chat, questions))
        assert drafting.generate(chats, count) == plain.generate(chats, count), "drafts changed the text"
        timings = interleave(side(drafting), side(plain), rounds)
        return Comparison(work, "without drafts", *timings, rate(1, "tok/s"), goal)

    yield compared("repeating code with a name changed", by_default, (_EDIT,), 256, 2.5, rounds=3)
    yield compared("prose", by_default, _PROSE, 128, 0.97, rounds=12)
    yield compared("prose, with 135M as a draft model", with_a_model, _PROSE, 128, None, rounds=3)


def cache_and_schema() -> Iterator[Comparison]:
    model, prefix = el.models.load(files.mixed(HEADLINE_MODEL, "Q4_K_M"), speculate=False), new_prompt(_PREFIX)
    timings = interleave(
        lambda: _generating(model, prefix + new_prompt(20), 1),
        lambda: _generating(model, new_prompt(_PREFIX + 20), 1),
        rounds=3,
    )
    yield Comparison(f"first token after {_PREFIX:,} cached and 20 new", "uncached", *timings, milliseconds, 10)
    free = partial(_per_token, model, _chat("Invent some people, as JSON."), 2 * _TOKENS)
    timings = interleave(partial(free, schema=_SCHEMA), free, rounds=15)
    yield Comparison("under a JSON Schema, without drafts", "free", *timings, rate(1, "tok/s"), 0.95)


def compare() -> Iterator[Comparison]:
    yield from streams()
    yield from drafts()
    yield from cache_and_schema()
