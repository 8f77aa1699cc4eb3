"""What runs inside the `sandbox`: chat templates, in the Jinja environment that they are written for, and patterns.

This file runs on its own, so it imports nothing of einloom's.
"""

from __future__ import annotations

import faulthandler
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_OUTPUT_CHARACTERS = 50_000_000
_MAX_MESSAGE_CHARACTERS = 500


class _RefusalError(Exception):
    """The messages are at fault, not the template."""


def serve(seconds: float, memory: int) -> None:
    """Answer each line of stdin on stdout. The process ends itself when a task takes too long."""
    with suppress(ImportError, OSError, ValueError):  # Windows has no such limit, and macOS may refuse it
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    print(json.dumps("ready"), flush=True)
    with open(os.devnull, "w") as nowhere:
        for request in sys.stdin.buffer:
            # This watchdog needs no GIL, so it also ends a single endless operation, such as a huge power.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            reply = json.dumps(answer(*json.loads(request)))
            faulthandler.cancel_dump_traceback_later()
            print(reply, flush=True)


def answer(task: str, *arguments: Any) -> tuple[str, Any]:
    """Whether it is "done", "refused" or "failed", and the result or the cause."""
    tasks: dict[str, Callable[..., object]] = {
        "render": _render,
        "check": _check,
        "first match": _first_match,
        "ends of matches": _ends_of_matches,
        "groups of matches": _groups_of_matches,
        "matches at": _matches_at,
    }
    try:
        return "done", tasks[task](*arguments)
    except _RefusalError as error:
        return "refused", str(error)[:_MAX_MESSAGE_CHARACTERS]
    except Exception as error:  # a template's expressions can raise anything
        return "failed", f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_CHARACTERS].removesuffix(": ")


def _first_match(patterns: list[str], text: str) -> int | None:
    return next((number for number, pattern in enumerate(patterns) if re.fullmatch(pattern, text)), None)


def _ends_of_matches(pattern: str, text: str) -> list[int]:
    return [found.end() for found in re.finditer(pattern, text, re.DOTALL)]


def _groups_of_matches(pattern: str, text: str) -> list[dict[str, str | None]]:
    return [found.groupdict() for found in re.finditer(pattern, text, re.DOTALL)]


def _matches_at(pattern: str, text: str, starts: list[int]) -> list[tuple[int, int, dict[str, tuple[int, int]]]]:
    """The span of each, and those of its named groups."""
    compiled = re.compile(pattern, re.DOTALL)
    matches = filter(None, (compiled.match(text, start) for start in starts))
    return [(*found.span(), {name: found.span(name) for name in compiled.groupindex}) for found in matches]


def _check(source: str) -> None:
    try:
        _compile(source)
    except TemplateSyntaxError as error:
        raise _RefusalError(f"line {error.lineno}: {error.message}") from error


def _render(source: str, variables: Mapping[str, Any], now: str | None) -> str:
    time = datetime.now() if now is None else datetime.fromisoformat(now)
    pieces, length = [], 0
    for piece in _compile(source).generate({"strftime_now": lambda format: time.strftime(format), **variables}):
        pieces.append(piece)
        length += len(piece)
        if length > _MAX_OUTPUT_CHARACTERS:
            raise _RefusalError(f"the chat template wrote over {_MAX_OUTPUT_CHARACTERS:,} characters; say less")
    return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; in a prompt it stands for its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _raise_exception})


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(f"the model's chat template refuses these messages: {message}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
