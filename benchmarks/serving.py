"""`einloom serve` against llama-server on SmolLM2-1.7B Q4_K_M, over HTTP. Each round has work that is new to both."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from itertools import count
from pydoc_data.topics import topics
from typing import NamedTuple

import httpx2

from benchmarks import files, harness, servers
from benchmarks.harness import HEADLINE_MODEL, Comparison, interleave, seconds

_TOKENS, _SHORT_ANSWER, _CODE_TOKENS, _SYSTEM_WORDS = 64, 32, 200, 400
_SUBJECTS = ("a lighthouse", "a loom", "the tide", "a glacier", "a beehive", "a windmill", "an eclipse", "a violin")
_TASKS = (
    *("Write a long story about {}.", "Explain in detail how {} works.", "Describe {} to a child, at length."),
    *("Write an essay on the history of {}.", "Write a letter home about {}.", "Give ten facts about {}."),
)
_QUESTIONS = (
    *("Summarise the notes.", "What is the first rule?", "Which exceptions do they name?", "Give an example."),
    *("Who should read them?", "What is the hardest part?", "Suggest a title.", "What do they leave out?"),
)
_REFERENCE = " ".join(topics[name] for name in ("execmodel", "import", "try", "assignment", "calls")).split()
_FUNCTIONS = (harness.interleave, harness.peak_memory, harness.Comparison, files.mixed)

Chat = list[dict[str, str]]


class _Work(NamedTuple):
    name: str
    chats: Callable[[int], list[Chat]]  # of each round
    clients: int
    tokens: int
    goal: float
    rounds: int


def _user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def _short_prompts(round_: int) -> list[Chat]:
    return [_user(_TASKS[round_].format(subject)) for subject in _SUBJECTS]


def _shared_system_prompt(round_: int) -> list[Chat]:
    notes = " ".join(_REFERENCE[round_ * _SYSTEM_WORDS :][:_SYSTEM_WORDS])
    return [[{"role": "system", "content": notes}, *_user(question)] for question in _QUESTIONS]


def _code_to_repeat(round_: int) -> list[Chat]:
    """The name is one that comes at least twice."""
    code = "\n\n".join(inspect.getsource(_FUNCTIONS[(round_ + step) % len(_FUNCTIONS)]) for step in range(2))
    name = next(name for name in re.findall(r"\b([a-z]{4,})(?= =|: )", code) if code.count(name) > 1)
    return [_user(f"```python\n{code}```\nRepeat this code exactly, but rename `{name}` to `{name}_{round_}`.")]


_WORKS = (
    _Work(
        f"one client, {_TOKENS} tokens", lambda n: [_user(f"Write a poem about {_SUBJECTS[n]}.")], 1, _TOKENS, 1.1, 7
    ),
    _Work("8 clients with different short prompts", _short_prompts, 8, _TOKENS, 2, 5),
    _Work("8 questions from 4 clients, after a new system prompt", _shared_system_prompt, 4, _SHORT_ANSWER, 4, 3),
    _Work("repeating code with a name changed", _code_to_repeat, 1, _CODE_TOKENS, 1.8, 3),
)


def _answer(http: httpx2.Client, chat: Chat, tokens: int) -> tuple[str, int]:
    """The text, and the prompt's length."""
    body = {"messages": chat, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        events = [line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: {")]
    *chunks, last = map(json.loads, events)
    assert last["usage"]["completion_tokens"] == tokens, "an answer has another length"
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return text, last["usage"]["prompt_tokens"]


def _timer(http: httpx2.Client, work: _Work) -> Callable[[], float]:
    rounds = count()

    def timed() -> float:
        chats = work.chats(next(rounds))
        with ThreadPoolExecutor(work.clients) as pool:
            return seconds(lambda: list(pool.map(lambda chat: _answer(http, chat, work.tokens), chats)))

    return timed


def _require_agreement(ours: httpx2.Client, theirs: httpx2.Client) -> None:
    """The two round differently, so only an answer that is all but certain can be compared."""
    chat = _user(f"```python\n{inspect.getsource(harness.require_alike)}```\nRepeat this code exactly.")
    (own, own_prompt), (other, other_prompt) = (_answer(http, chat, _SHORT_ANSWER) for http in (ours, theirs))
    assert own_prompt == other_prompt and SequenceMatcher(a=own, b=other).ratio() > 0.9, "the two disagree"


def compare() -> Iterator[Comparison]:
    path = files.mixed(HEADLINE_MODEL, "Q4_K_M")
    with servers.einloom(path) as (ours, _), servers.llama_server(path) as (theirs, _):
        _require_agreement(ours, theirs)
        for work in _WORKS:
            timings = interleave(_timer(ours, work), _timer(theirs, work), work.rounds)
            yield Comparison(work.name, "llama-server", *timings, lambda elapsed: f"{elapsed:.1f} s", work.goal)
