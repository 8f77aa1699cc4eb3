"""`x.at[index]`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from einloom._ir.value import Value

T = TypeVar("T")


class At(Generic[T]):
    def __init__(self, value: Value, wrap: Callable[[Value], T]) -> None:
        self._value, self._wrap = value, wrap
