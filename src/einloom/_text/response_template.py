"""Transformers' `response_template`: a checkpoint's own account of the regions of an answer, read and checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from einloom._errors import CheckpointError
from einloom._records import record
from einloom._text import sandbox
from einloom._text.pattern_openings import openings_of

CONTENT_PARSERS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")
_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {
    "open", "open_pattern", "close", "close_pattern", "content", "content_args", "repeats", "join", "optional",
    "transform", "transform_each",
}  # fmt: skip
# Literals are matched outside the sandbox, so their number and length bound the work for each character.
_MAX_FIELDS, _MAX_LITERALS, _MAX_CHARACTERS = 16, 16, 1000
# Transformers uses the `regex` package, which has a second way to name a group.
_SHORT_GROUP_NAME = re.compile(r"(?<!\\)\(\?<(?=\w)")


@record
class Delimiter:
    """One of some literal texts, or a pattern whose matches begin with one of them."""

    texts: tuple[str, ...]  # the longest first
    pattern: str | None = None


@dataclass(frozen=True, eq=False)
class ResponseField:
    name: str
    opener: Delimiter | None  # None for the field that takes the text outside all others
    closer: Delimiter | None
    parser: str
    parser_args: Mapping[str, Any]
    join: str
    transform: Any
    transforms_each: bool


@dataclass(frozen=True, eq=False)
class ResponseTemplate:
    anchor: Delimiter
    fields: tuple[ResponseField, ...]

    def prefill(self, prompt: str) -> str:
        """What follows the last anchor, and so is already a part of the answer."""
        if self.anchor.pattern is None:
            ends = [prompt.rfind(text) + len(text) for text in self.anchor.texts if text in prompt]
        else:
            ends = run_pattern("ends of matches", self.anchor.pattern, prompt)
        return prompt[max(ends) :] if ends else ""


def run_pattern(task: str, *arguments: object) -> Any:
    outcome, result = sandbox.ask(task, *arguments)
    if outcome != "done":
        raise CheckpointError(f"one of its patterns failed ({result})")
    return result


def in_pythons_syntax(pattern: str) -> str:
    return _SHORT_GROUP_NAME.sub("(?P<", pattern)


def read_response_template(spec: object) -> ResponseTemplate:
    """Raises a CheckpointError whose message is only the cause."""
    spec = _object(spec, "it", _KEYS)
    if spec.get("version", 1) != 1:
        raise CheckpointError(f"it has the version {spec['version']!r:.20}, and only 1 is known")
    described = spec.get("fields")
    if not (isinstance(described, dict) and 0 < len(described) <= _MAX_FIELDS):
        raise CheckpointError(f'its "fields" must be an object of 1 to {_MAX_FIELDS} fields')
    fields = tuple(_field(name, field) for name, field in described.items())
    if sum(field.opener is None for field in fields) > 1:
        raise CheckpointError('more than one of its fields has neither "open" nor "open_pattern"')
    anchor = _delimiter(spec, "start_anchor")
    if anchor is None:
        raise CheckpointError('it has neither "start_anchor" nor "start_anchor_pattern"')
    return ResponseTemplate(anchor, fields)


def _field(name: str, described: object) -> ResponseField:
    what = f"its field {name!r:.40}"
    spec = _object(described, what, _FIELD_KEYS)
    parser, parser_args, join = spec.get("content", "text"), spec.get("content_args", {}), spec.get("join") or ""
    if parser not in CONTENT_PARSERS:
        raise CheckpointError(f"{what} has the unknown content {parser!r:.40}")
    if not (isinstance(parser_args, dict) and isinstance(join, str)):
        raise CheckpointError(f'{what} needs an object as its "content_args", and a string as its "join"')
    opener, closer = _delimiter(spec, "open"), _delimiter(spec, "close")
    transform, transforms_each = spec.get("transform"), bool(spec.get("transform_each"))
    return ResponseField(name, opener, closer, parser, parser_args, join, transform, transforms_each)


def _object(spec: object, what: str, keys: set[str]) -> dict[str, Any]:
    if not isinstance(spec, dict):
        raise CheckpointError(f"{what} is not an object")
    if unknown := sorted(spec.keys() - keys):
        raise CheckpointError(f"{what} has the unknown key {unknown[0]!r:.40}")
    return spec


def _delimiter(spec: Mapping[str, Any], key: str) -> Delimiter | None:
    pattern_key = f"{key}_pattern"
    if key in spec and pattern_key in spec:
        raise CheckpointError(f'it has both "{key}" and "{pattern_key}" in one place')
    if key in spec:
        texts = spec[key] if isinstance(spec[key], list) else [spec[key]]
        if not (0 < len(texts) <= _MAX_LITERALS and all(map(_is_short_text, texts))):
            raise CheckpointError(
                f'its "{key}" must be 1 to {_MAX_LITERALS} strings of 1 to {_MAX_CHARACTERS} characters'
            )
        return Delimiter(tuple(sorted(texts, key=len, reverse=True)))
    if pattern_key not in spec:
        return None
    if not _is_short_text(spec[pattern_key]):
        raise CheckpointError(f'its "{pattern_key}" must be a string of 1 to {_MAX_CHARACTERS} characters')
    pattern = in_pythons_syntax(spec[pattern_key])
    run_pattern("ends of matches", pattern, "")  # which finds out whether it compiles
    texts, are_whole = openings_of(pattern)
    if len(texts) > _MAX_LITERALS:
        return Delimiter(("",), pattern)
    # Of two alternatives that both match, a pattern takes the first and not the longer.
    is_literal = are_whole and not any(a != b and a.startswith(b) for a in texts for b in texts)
    return Delimiter(tuple(sorted(texts, key=len, reverse=True)), None if is_literal else pattern)


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _MAX_CHARACTERS
