"""Looking at a tensor's values for a moment, as writing them to a file does."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from einloom import Tensor
from einloom._formats.safetensors import Deferred


def borrowed(tensor: Tensor) -> NDArray[Any]:
    """The values, valid until the tensor is donated. After `.numpy()`, donating it would have to copy it."""
    if tensor._value.scope is not None:
        return tensor.numpy()  # which explains that a traced tensor has no values
    return tensor._value.stored().peek()


def deferred(tensor: Tensor) -> Deferred:
    return Deferred(tensor.shape, tensor.dtype, lambda: borrowed(tensor))
