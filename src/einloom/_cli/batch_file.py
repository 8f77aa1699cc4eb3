"""A file of prompts for `generate --batch`: JSON lines, or one JSON array."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from einloom._cli.framing import Framing, as_messages, has_system_message
from einloom._cli.inputs import opened, origin_of
from einloom._engine.options import Options
from einloom._errors import DataError, Error
from einloom._formats.json_records import fields_of, numbered_values, take_messages, take_string
from einloom._formats.text_file import lines_of
from einloom._text.messages import Message, read_chat

_OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))
_INTEGER_OPTIONS = ("max_tokens", "top_k", "seed", "logprobs")
_KNOWN_KEYS = _OPTIONS | {"id", "prompt", "messages", "system", "chat_template_kwargs"}
_LARGEST_EXACT_FLOAT = 2**53
_EACH_LINE = "one object, or one string in double quotes,"


class BatchRecord(NamedTuple):
    place: str  # `file:line`
    prompt: str | Sequence[Message]
    options: Options
    copied: dict[str, Any]  # the start of its result: "id" and "extra", if it has them


def placed_values(file: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value of the file, or of stdin for "-", after its `file:line`."""
    origin = origin_of(file)
    with opened(file) as source:
        for line, value in numbered_values(lines_of(source, origin), origin, _EACH_LINE):
            yield f"{origin}:{line}", value


def read_record(place: str, value: object, defaults: Options) -> BatchRecord:
    given = {"prompt": value} if isinstance(value, str) else value
    try:
        if not isinstance(given, dict):
            raise DataError(f"a record must be a JSON string or object, not {json.dumps(given):.40}")
        fields = fields_of(given, "a record")
        copied = {"id": fields["id"]} if "id" in fields else {}
        if extra := {key: item for key, item in given.items() if key.strip().lower() not in _KNOWN_KEYS}:
            copied["extra"] = extra
        return BatchRecord(place, _prompt(fields), _options(fields, defaults), copied)
    except Error as error:
        raise DataError(f"{place}: {error}") from None


def _prompt(fields: dict[str, Any]) -> str | Sequence[Message]:
    prompt = _text_or_messages(fields)
    if fields.get("system", "") == "":
        return prompt
    if has_system_message(as_messages(prompt)):
        raise DataError('a record has both "system" and a system message; keep one')
    return Framing(raw=False, system=take_string(fields, "system")).framed(prompt)


def _text_or_messages(fields: dict[str, Any]) -> str | Sequence[Message]:
    # A table fills the column that a row does not use with an empty value.
    keys = [key for key in ("prompt", "messages") if fields.get(key, "") not in ("", [])]
    if len(keys) == 2:
        raise DataError('a record has both "prompt" and "messages"; keep one')
    if not keys and fields.get("prompt") != "":
        raise DataError(f'a record needs a "prompt" or some "messages", but this has {json.dumps(list(fields)):.80}')
    key = keys[0] if keys else "prompt"
    if key == "prompt" and not isinstance(fields[key], list):
        return take_string(fields, key)
    messages = take_messages(fields, key)
    read_chat(messages, first=1)
    return messages


def _options(fields: dict[str, Any], defaults: Options) -> Options:
    """The record's own, and for the rest those of the command line."""
    own = {name: value for name, value in fields.items() if name in _OPTIONS and value != ""}
    if fields.get("chat_template_kwargs"):  # as training data and the server call it
        if "template_args" in own:
            raise DataError('a record has both "template_args" and "chat_template_kwargs"; keep one')
        own["template_args"] = fields["chat_template_kwargs"]
    if not own:
        return defaults

    for name in _INTEGER_OPTIONS:
        # A table's column of integers turns into floats once it has a gap.
        if isinstance(value := own.get(name), float) and value.is_integer() and value < _LARGEST_EXACT_FLOAT:
            own[name] = int(value)
    if not isinstance(own.get("ignore_eos", False), bool):
        raise DataError(f"ignore_eos must be true or false, not {json.dumps(own['ignore_eos']):.40}")
    if "schema" in own and "regex" in own:
        raise DataError('a record has both "schema" and "regex"; keep one')
    if "schema" in own or "regex" in own:
        own = {"schema": None, "regex": None} | own  # either replaces both flags
    read_chat([], own.get("tools"), own.get("template_args"))
    return dataclasses.replace(defaults, **own)
