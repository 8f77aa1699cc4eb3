"""What operations take and give. A value is immutable, and compares by identity."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from einloom._errors import DonatedError
from einloom._ir.extents import Shape
from einloom._ir.types import Names, TensorType, with_encoding
from einloom._storage.dtypes import Array, DType, convert
from einloom._storage.storage import Storage


class Scope:
    """Stands for one trace, so that a value which outlives its trace can be recognised."""

    __slots__ = ("open",)

    def __init__(self) -> None:
        self.open = True


class Value:
    """Either traced, and then it has a scope, or concrete, and then it has storage until it is donated.

    A concrete value's encoding is always that of its storage.
    """

    __slots__ = ("scope", "storage", "type", "wrapped")

    def __init__(self, type_: TensorType, scope: Scope | None = None, storage: Storage | None = None) -> None:
        if storage is not None and storage.encoding is not type_._encoding:
            type_ = with_encoding(type_, storage.encoding)
        self.type = type_
        self.scope = scope
        self.storage = storage
        self.wrapped = False  # in a Tensor

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def names(self) -> Names:
        return self.type.names

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def stored(self) -> Storage:
        if self.storage is None:
            raise DonatedError(
                f"this tensor, {self.type}, was donated to a jitted function and no longer has values; "
                "use that function's result, or leave the argument out of donate_argnums"
            )
        return self.storage


def constant(array: Array, names: Names = None) -> Value:
    """A concrete value over `array`, which nobody may change afterwards."""
    return Value(TensorType(array.dtype, array.shape, names), None, Storage(array))


def scalar(number: Any, dtype: DType) -> Value:
    return constant(convert(np.asarray(number), dtype))


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]
