"""The calls in one region of an answer, by the parser and the transform that a response template names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from einloom._formats.bounded_json import loads
from einloom._text.answer_formats import Tool
from einloom._text.parsing.argument_types import declared_types, typed
from einloom._text.parsing.calls import call_from_object
from einloom._text.parsing.cursor import MalformedError, read_whole
from einloom._text.parsing.literals import LiteralReader, checked
from einloom._text.parsing.parts import ToolCall
from einloom._text.response_template import ResponseField, in_pythons_syntax, run_pattern

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def calls_in(body: str, field: ResponseField, captures: Mapping[str, str], tools: Sequence[Tool]) -> list[ToolCall]:
    """Raises ValueError if there are none, whether the text or the template is at fault."""
    try:
        value = _parsed(body, field.parser, field.parser_args)
        if field.transforms_each:
            value = [_filled(field.transform, {**captures, **item}) for item in value]
        elif field.transform is not None:
            value = _filled(field.transform, {**captures, "content": value})
    except (TypeError, LookupError, AttributeError) as error:  # the parsers' arguments may be any JSON
        raise MalformedError(str(error)) from error
    calls = [call_from_object(item) for item in (value if isinstance(value, list) else [value])]
    if not calls:
        raise MalformedError("the list of calls is empty")
    if "value_parser_by" in field.parser_args:  # then the model has said each type itself
        return checked(calls)
    quotes_strings = field.parser in ("json", "python-call-list")
    return checked([_with_declared_types(call, tools, quotes_strings) for call in calls])


def _with_declared_types(call: ToolCall, tools: Sequence[Tool], quotes_strings: bool) -> ToolCall:
    arguments = dict(call["arguments"])
    for key, value in call["arguments"].items():
        types = declared_types(tools, call["name"], key)
        if not types or (quotes_strings and "string" in types):
            continue
        if isinstance(value, str):
            arguments[key] = typed(value, types)
        elif isinstance(value, list) and "array" not in types:  # a key that came several times
            arguments[key] = [typed(item, types) if isinstance(item, str) else item for item in value]
    return ToolCall(name=call["name"], arguments=arguments)


def _parsed(text: str, parser: str, args: Mapping[str, Any]) -> Any:
    match parser:
        case "text":
            return _stripped(text, args)
        case "int":
            return int(text)
        case "float":
            return float(text)
        case "bool":
            return _stripped(text, args).lower() in ("true", "1")
        case "json":
            return _json(text, args)
        case "xml-inline":
            return _tags(text, args)
        case "kv-lines":
            return _lines(text, args)
        case "python-call-list":
            return read_whole(text, lambda cursor: LiteralReader(cursor).python_calls())
    raise MalformedError(f"the parser {parser!r:.40} is unknown")


def _stripped(text: str, args: Mapping[str, Any]) -> str:
    return text.strip() if args.get("strip", True) else text


def _json(text: str, args: Mapping[str, Any]) -> Any:
    delimiters = args.get("string_delims", [])
    try:
        if delimiters or args.get("unquoted_keys"):
            return read_whole(text, lambda cursor: LiteralReader(cursor, delimiters).value())
        return loads(text)
    except ValueError:
        if args.get("allow_non_json"):
            return _stripped(text, args)
        raise


def _tags(text: str, args: Mapping[str, Any]) -> dict[str, Any]:
    by_capture = args.get("value_parser_by") or {"group": None, "parsers": {}}
    values: dict[str, list[Any]] = {}
    for groups in run_pattern("groups of matches", in_pythons_syntax(args["tag_pattern"]), text):
        parser = by_capture["parsers"].get(groups.get(by_capture["group"]), args.get("value_parser"))
        values.setdefault(groups["key"].strip(), []).append(_inner(groups.get("value") or "", parser))
    if text.strip() and not values:
        raise MalformedError("the arguments are not in tags")
    merges = args.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _lines(text: str, args: Mapping[str, Any]) -> dict[str, Any]:
    lines: Iterable[str] = (_stripped(line, args) for line in text.split(args.get("line_sep", "\n")))
    entries = (line.partition(args.get("kv_sep", ":")) for line in lines)
    return {
        _stripped(key, args): _inner(_stripped(value, args), args.get("value_parser"))
        for key, separator, value in entries
        if separator
    }


def _inner(text: str, parser: Mapping[str, Any] | None) -> Any:
    return text if parser is None else _parsed(text, parser.get("name", "text"), parser.get("args", {}))


def _filled(transform: Any, scope: Mapping[str, Any]) -> Any:
    """A string such as "{content.args}" stands for that value."""
    if isinstance(transform, dict):
        return {key: _filled(item, scope) for key, item in transform.items()}
    if isinstance(transform, list):
        return [_filled(item, scope) for item in transform]
    if not (isinstance(transform, str) and (placeholder := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = scope
    for key in placeholder[1].split("."):
        value = value[key]
    return value
