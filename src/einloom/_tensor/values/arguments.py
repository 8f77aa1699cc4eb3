"""Arguments that Python must read for itself: options, and the data on which a result's shape depends."""

from __future__ import annotations

from einloom._errors import ArgumentError, TraceError, caller_location, located
from einloom._ir.value import Value
from einloom._storage.dtypes import Array


def argument_error(message: str) -> ArgumentError:
    return ArgumentError(located(message, caller_location()))


def deciding_shape(operation: str, x: Value, way_out: str) -> Array:
    """The values of `x`, which a trace does not have."""
    if x.scope is not None:
        message = (
            f"{operation}: the shape of the result depends on the values of {x.type}, which is being traced and has "
            f"none; call it outside jit, grad and vmap, or {way_out}"
        )
        raise TraceError(located(message, caller_location()))
    return x.stored().read()
