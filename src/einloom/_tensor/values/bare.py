"""What a tensor holds, for the code below the Tensor class, and the other things that may stand for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from einloom._ir.value import Value
from einloom._storage.dtypes import DType

Axis: TypeAlias = int | str
Axes: TypeAlias = Axis | Sequence[Axis] | None
NamesArgument: TypeAlias = str | Sequence[str] | None
Operand: TypeAlias = Any  # a Tensor, a NumPy array, a Python number, a nested list or a dynamic extent


class BareTensor:
    """A Tensor without its methods. Users never get one."""

    __slots__ = ("_exact", "_value")

    def __init__(self, value: Value, exact: Value | None = None) -> None:
        self._value = value
        # A tensor made of Python numbers alone takes on the dtype of whatever it meets, from these 64-bit values.
        self._exact = exact

    @property
    def dtype(self) -> DType:
        return self._value.dtype


def is_data(x: object) -> bool:
    return isinstance(x, BareTensor | np.ndarray | np.generic | int | float | list | tuple)
