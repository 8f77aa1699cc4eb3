"""Arrays that wait to be written to a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einloom._records import record
from einloom._tensor.borrowing import borrowed
from einloom._tensor.tensor import Tensor


@record
class Deferred:
    """An array that is made only when its turn to be written comes, and is dropped before the next."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], NDArray[Any]]

    def astype(self, dtype: np.dtype[Any]) -> Deferred:
        return Deferred(self.shape, dtype, lambda: self.read().astype(dtype, copy=False))


def deferred(tensor: Tensor) -> Deferred:
    return Deferred(tensor.shape, tensor.dtype, lambda: borrowed(tensor))
