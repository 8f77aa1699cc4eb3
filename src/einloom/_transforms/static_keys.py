"""Keys that tell apart what Python calls equal but programs do not: 1, 1.0 and True, or 0.0 and -0.0, at any depth."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Set
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

_PLAIN = frozenset({str, int, bool, bytes, type(None)})  # equal values of one of these types are the same
_TOLD_APART_BY_REPR = frozenset({float, complex, Decimal, range})
_COMPLEX = complex | np.complexfloating
_SCALAR = float | Decimal | np.generic


def static_key(value: Any) -> Hashable:
    """Hashing it raises a TypeError if `value` cannot be hashed."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind in _TOLD_APART_BY_REPR:
        return kind, repr(value)  # by which NaN also equals NaN
    if isinstance(value, np.generic):
        return kind, value.dtype, value.tobytes()
    if isinstance(value, tuple) and kind.__eq__ is tuple.__eq__:
        kinds = tuple(map(type, value))
        return kind, kinds, value if _PLAIN.issuperset(kinds) else tuple(map(static_key, value))
    return value, _makeup(value, ())


def _makeup(value: Any, enclosing: tuple[int, ...]) -> Hashable:
    """What equality overlooks: types, and the signs of zeros. Which values matter is left to `==` to say."""
    kind: Any = type(value)
    if kind in _PLAIN or kind.__eq__ is object.__eq__ or id(value) in enclosing:
        return (kind,)
    if isinstance(value, _COMPLEX):
        return kind, _is_minus_zero(value.real), _is_minus_zero(value.imag)
    if isinstance(value, _SCALAR):
        return kind, _is_minus_zero(value)
    if isinstance(value, np.ndarray):
        return kind, value.dtype
    enclosing = (*enclosing, id(value))
    if kind is tuple:
        return kind, _of_each(value, enclosing)
    if (names := _compared_fields(kind)) is not None:
        return kind, _of_each([getattr(value, name, None) for name in names], enclosing)
    attributes = _attributes(value)
    return kind, _of_items(value, enclosing), tuple(attributes), _of_each(attributes.values(), enclosing)


def _is_minus_zero(number: Any) -> bool:
    return not number and number == 0 and math.copysign(1, number) < 0


def _of_items(value: Any, enclosing: tuple[int, ...]) -> Hashable:
    if isinstance(value, tuple | list | deque):
        return _of_each(value, enclosing)
    if isinstance(value, Mapping):
        return tuple(value), _of_each(value.keys(), enclosing), _of_each(value.values(), enclosing)
    if isinstance(value, Set):  # which has no order, so each item says whose makeup it is
        return frozenset([(item, _makeup(item, enclosing)) for item in value])
    return None


def _of_each(values: Collection[Any], enclosing: tuple[int, ...]) -> Hashable:
    kinds = tuple(map(type, values))
    if _PLAIN.issuperset(kinds):
        return kinds
    return tuple([kind if kind in _PLAIN else _makeup(value, enclosing) for kind, value in zip(kinds, values)])


@lru_cache(maxsize=256)
def _compared_fields(kind: Any) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind) if field.compare)


def _attributes(value: Any) -> dict[str, Any]:
    """Those that its `==` may look at. A cached one follows from the rest, and appears only once it is read."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    found = (in_dict or {}) | (in_slots or {})
    return {name: x for name, x in found.items() if not isinstance(getattr(type(value), name, None), cached_property)}
