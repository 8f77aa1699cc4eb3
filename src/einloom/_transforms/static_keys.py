"""Keys that tell apart what Python calls equal but programs do not: 1, 1.0 and True, or 0.0 and -0.0, at any depth."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Set
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

_PLAIN = frozenset({str, int, bool, bytes, type(None)})  # equal values of one of these types are the same
_TOLD_APART_BY_REPR = frozenset({float, complex, Decimal, range})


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
    return _ByEquality(value)


class _ByEquality:
    """Which values matter is left to the object's own `==`. It is compared with another, not described on its own,
    since it may hold much that `==` ignores, such as a log that grows.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByEquality):
            return False
        a, b = self._value, other._value
        return a is b or (type(a) is type(b) and a == b and not _only_seem_equal(a, b, set()))


def _only_seem_equal(a: Any, b: Any, visited: set[tuple[int, int]]) -> bool:
    """Whether, at some place in both, equal values have other types or other signs of zero."""
    kind: Any = type(a)
    if a is b or (id(a), id(b)) in visited:
        return False
    if kind is not type(b):
        return _are_equal(a, b)
    if kind in _PLAIN or _compares_by_identity(kind):
        return False
    if kind in _TOLD_APART_BY_REPR or isinstance(a, np.generic):
        return _are_equal(a, b) and static_key(a) != static_key(b)
    if isinstance(a, np.ndarray):
        return bool(a.dtype != b.dtype)
    if isinstance(a, Mapping) and a.keys() == b.keys() and list(a) != list(b):
        return True  # a loop over them would run in another order
    enclosing = {*visited, (id(a), id(b))}
    return any(_only_seem_equal(x, y, enclosing) for x, y in _counterparts(a, b))


def _compares_by_identity(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except Exception:  # as for arrays, or an `==` that expects its own kind
        return False


def _counterparts(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    """What two objects of one type hold at the same places."""
    kind: Any = type(a)
    if (names := _compared_fields(kind)) is not None:
        yield from ((getattr(a, name, None), getattr(b, name, None)) for name in names)
        return
    if isinstance(a, tuple | list | deque):
        yield from zip(a, b)
    elif isinstance(a, Mapping | Set):
        own = {key: key for key in a}
        for key in filter(own.__contains__, b):
            yield own[key], key
            if isinstance(a, Mapping):
                yield a[key], b[key]
    of_a, of_b = _attributes(a), _attributes(b)
    yield from ((of_a[name], of_b[name]) for name in of_a if name in of_b)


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
