"""The array API standard's ways to make a tensor of other data, which copy only if they must."""

from __future__ import annotations

from typing import Any

from einloom._backends.registry import find_device
from einloom._errors import ArgumentError, DTypeError, caller_location, located
from einloom._storage.dtypes import as_dtype
from einloom._tensor.tensor import Tensor, as_tensor, tensor
from einloom._tensor.values.axes import as_names
from einloom._tensor.values.bare import NamesArgument, Operand


class _CopyNeeded(ArgumentError, BufferError):
    """The standard asks for a ValueError in one place and a BufferError in another."""


class _NotDLPack(DTypeError, AttributeError):
    pass


def asarray(
    obj: Any, dtype: Any = None, *, names: NamesArgument = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """Like `el.tensor`, but a tensor that is already as asked is returned itself."""
    return _as_asked("asarray", memoryview(obj) if isinstance(obj, bytes) else obj, dtype, names, device, copy)


def from_dlpack(
    x: Any, /, *, names: NamesArgument = None, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A copy of another library's array, on the device where that lies unless `device` names another."""
    if not hasattr(x, "__dlpack__"):
        message = f"from_dlpack: a {type(x).__name__} has no __dlpack__ method; use el.asarray"
        raise _NotDLPack(located(message, caller_location()))
    return _as_asked("from_dlpack", x, None, names, device, copy)


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Without `copy`, a tensor that is already as asked is returned itself."""
    given = tensor(x, dtype=dtype) if isinstance(x, list | tuple) else as_tensor(x)
    unchanged = not copy and given.dtype == as_dtype(dtype) and given._exact is None
    converted = given if unchanged else given.astype(dtype)
    return converted if device is None else converted.to(device)


def _as_asked(
    operation: str, data: Any, dtype: Any, names: NamesArgument, device: str | None, copy: bool | None
) -> Tensor:
    if not isinstance(data, Tensor):
        if copy is False:
            raise _copy_needed(
                operation, f"a tensor never changes, so it cannot share a {type(data).__name__}'s memory"
            )
        return tensor(data, names, dtype, device)
    is_traced = data._value.scope is not None
    converts = dtype is not None and as_dtype(dtype) != data.dtype
    moves = device is not None and find_device(device).name != data.device and not is_traced
    if copy is False and (converts or moves):
        raise _copy_needed(
            operation, f"{data._value.type} on {data.device} is not in the dtype or on the device asked for"
        )
    # A Python number stops adapting to what it meets once it is given a dtype.
    if copy or converts or moves or (dtype is not None and data._exact is not None):
        return tensor(data, names, dtype, device)
    return data if names is None else data.named(*as_names(operation, names, data._value.shape) or ())


def _copy_needed(operation: str, reason: str) -> _CopyNeeded:
    return _CopyNeeded(located(f"{operation} with copy=False: {reason}; leave copy out", caller_location()))
