"""Some formats write the number 5 and the string "5" alike. The tool's schema says which is meant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einloom._text.answer_formats import Tool
from einloom._text.parsing.cursor import read_whole
from einloom._text.parsing.literals import LiteralReader, checked

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_COMBINATIONS = ("anyOf", "oneOf", "allOf")


def declared_types(tools: Sequence[Tool], name: str, key: str) -> set[str]:
    """Those that an argument may have. Empty if the schema does not say."""
    root = next((tool.parameters for tool in tools if tool.name == name), None)
    types: set[str] = set()
    for parameters in _alternatives(root, root):
        properties = parameters.get("properties")
        is_listed = isinstance(properties, Mapping) and key in properties
        argument = parameters["properties"][key] if is_listed else parameters.get("additionalProperties")
        for schema in _alternatives(argument, root):
            types |= _own_types(schema)
    return types


def typed(text: str, types: set[str]) -> Any:
    """The value that a text spells, if that is of one of the types or none is declared; else the text itself."""
    if types == {"string"}:
        return text
    try:
        value = checked(read_whole(text, lambda cursor: LiteralReader(cursor).value()))
    except ValueError:
        return text
    kind = _type_name(value)
    if kind == "string":
        return text
    if not types or kind in types or (kind == "integer" and "number" in types):
        return value
    if kind == "number" and "integer" in types and value.is_integer():
        return int(value)
    return text


def _alternatives(schema: object, root: object) -> list[Mapping[str, Any]]:
    """The schema, and all that it combines or refers to. References may go round in a circle."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if isinstance(each, Mapping) and id(each) not in found:
            found[id(each)] = each
            waiting.append(_referred(each.get("$ref"), root))
            waiting += [part for keyword in _COMBINATIONS for part in _as_list(each.get(keyword))]
    return list(found.values())


def _referred(reference: object, root: object) -> object:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):  # an anchor leaves the type unsaid
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type")
    types = {name.lower() for name in [declared, *_as_list(declared)] if isinstance(name, str)}
    types |= set(map(_type_name, _as_list(schema.get("enum"))))
    if "const" in schema:
        types.add(_type_name(schema["const"]))
    if schema.get("nullable"):
        types.add("null")
    return types & {*_TYPE_NAMES.values(), "null"}


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
