"""What any Python value holds, in a form that is the same in every process."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Set
from typing import Any

from einloom._formats.bounded_json import MAX_NESTING

_SCALARS = (str, int, float, bool, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def is_json(value: object, depth: int = 0) -> bool:
    """Made of JSON's own types, with none that only derives from one."""
    if type(value) is dict:
        return depth < MAX_NESTING and all(type(key) is str and is_json(item, depth + 1) for key, item in value.items())
    if type(value) is list:
        return depth < MAX_NESTING and all(is_json(item, depth + 1) for item in value)
    return type(value) in _SCALARS


def content_of(value: Any, around: tuple[int, ...] = ()) -> object:
    """Nested lists of scalars, with no address and no order that hashing decides. `around` has what holds it."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python refuses to write a huge one in decimals
    if type(value) in (str, float, bytes):
        return value
    if id(value) in around or len(around) > MAX_NESTING:
        return ["itself"]
    inner = (*around, id(value))
    if isinstance(value, Mapping):
        pairs = ([content_of(key, inner), content_of(item, inner)] for key, item in value.items())
        return ["dict", *sorted(pairs, key=lambda pair: ascii(pair[0]))]
    if isinstance(value, Set):
        return ["set", *sorted((content_of(item, inner) for item in value), key=ascii)]
    if isinstance(value, list | tuple):
        return ["list", *(content_of(item, inner) for item in value)]
    if isinstance(value, type):
        return ["type", value.__qualname__]
    if hasattr(value, "tolist"):
        return content_of(value.tolist(), inner)
    return [type(value).__qualname__, content_of(_state(value), inner)]


def _state(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare}
    if not any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return _ADDRESS.sub("", repr(value))
