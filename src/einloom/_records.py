"""The decorator for a private class of fields that never change, which makes it a dataclass that compares by value.

`dataclass(frozen=True)` would do the same, but it compiles six methods for each of over a hundred classes, at every
start of a process. Here only `__init__` is compiled, and it is mypy that keeps the fields from changing. So a class
whose instances reach a user is a frozen dataclass instead.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: type[T]) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` would work one out from the signature, slowly
    made: Any = dataclass(kind, repr=False, eq=False)
    identity = attrgetter("__class__", *(own.name for own in fields(made) if own.compare))

    def equals(self: T, other: object) -> bool:
        return type(other) is type(self) and identity(self) == identity(other)

    made.__eq__, made.__hash__, made.__repr__ = equals, lambda self: hash(identity(self)), _described
    return kind


def _described(instance: Any) -> str:
    shown = [f"{own.name}={getattr(instance, own.name)!r}" for own in fields(instance) if own.repr]
    return f"{type(instance).__qualname__}({', '.join(shown)})"
