"""The decorator for a primitive with parameters, which makes it a dataclass that compares by value.

`dataclass(frozen=True)` would do the same, but it compiles six methods for each of some sixty classes, at every start
of a process. Here only `__init__` is compiled, and it is mypy that keeps the fields from changing.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def with_parameters(kind: type[T]) -> type[T]:
    record: Any = dataclass(kind, repr=False, eq=False)
    identity = attrgetter("__class__", *(own.name for own in fields(record) if own.compare))

    def equals(self: T, other: object) -> bool:
        return type(other) is type(self) and identity(self) == identity(other)

    record.__eq__, record.__hash__, record.__repr__ = equals, lambda self: hash(identity(self)), _described
    return kind


def _described(primitive: Any) -> str:
    shown = [f"{own.name}={getattr(primitive, own.name)!r}" for own in fields(primitive) if own.repr]
    return f"{type(primitive).__qualname__}({', '.join(shown)})"
