"""The Jinja environment that chat templates are written for, in a sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from einloom._errors import CheckpointError, DataError

_MAX_SOURCE_CHARACTERS = 1_000_000
_MAX_OUTPUT_CHARACTERS = 50_000_000


def render(source: str, variables: Mapping[str, Any], origin: object) -> str:
    if len(source) > _MAX_SOURCE_CHARACTERS:
        raise CheckpointError(f"the chat template in {origin} is over {_MAX_SOURCE_CHARACTERS:,} characters long")
    pieces = []
    length = 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > _MAX_OUTPUT_CHARACTERS:
                raise DataError(f"the chat template wrote over {_MAX_OUTPUT_CHARACTERS:,} characters; say less")
    except DataError:
        raise
    except Exception as error:  # a template's expressions can raise anything
        raise CheckpointError(
            f"the chat template in {origin} failed ({type(error).__name__}: {error}); "
            "repair it, or give the prompt as plain text"
        ) from error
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
    return environment.from_string(source, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _raise_exception(message: object) -> NoReturn:
    raise DataError(f"the model's chat template refuses these messages: {message}")


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
