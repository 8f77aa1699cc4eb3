"""A dynamic extent, as a traced function sees it in `x.shape`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from einloom._errors import DTypeError, TraceError, caller_location, located
from einloom._ir.extents import Extent, Polynomial, lower_bound, upper_bound
from einloom._tensor.values.bare import is_data


def _operator(operation: Callable[[Any, Any], Any], *, reflected: bool = False, exact: bool = True) -> Any:
    def method(self: DynamicExtent, other: Any) -> Any:
        pair = (other, self) if reflected else (self, other)
        if exact and is_extent(other):
            try:
                return present_extent(operation(*map(as_extent, pair)), self._as_tensor)
            except ZeroDivisionError as error:
                raise TraceError(located(f"cannot divide by an extent: {error}", caller_location())) from None
        if isinstance(other, tuple | list | str):
            return NotImplemented
        return operation(*map(self._as_tensor, pair))

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: DynamicExtent, other: Any) -> Any:
        if is_extent(other):
            difference = self._polynomial - as_extent(other)
            low, high = lower_bound(difference), upper_bound(difference)
            verdicts = {compare(low, 0), compare(high, 0), compare(min(max(low, 0), high), 0)}
            if len(verdicts) == 1:
                return verdicts.pop()
        if not (is_data(other) or isinstance(other, DynamicExtent)):
            return NotImplemented
        # The answer is only known at run time: a traced boolean, which `where` takes and `if` refuses.
        return compare(self._as_tensor(self), other)

    return method


def _remainder(a: Any, b: Any) -> Any:
    return a - a // b * b


class DynamicExtent:
    """Integer arithmetic on it gives extents, which work in shapes and slices; anything else gives a scalar tensor."""

    __slots__ = ("_as_tensor", "_polynomial")
    __array_ufunc__ = None

    def __init__(self, polynomial: Polynomial, as_tensor: Callable[[Any], Any]) -> None:
        self._polynomial, self._as_tensor = polynomial, as_tensor

    def __repr__(self) -> str:
        return repr(self._polynomial)

    def __hash__(self) -> int:
        return hash(self._polynomial)

    def __neg__(self) -> Any:
        return present_extent(-self._polynomial, self._as_tensor)

    def __index__(self) -> int:
        return static_extent(self._polynomial)

    __int__ = __float__ = __index__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, int) and other >= 0:
            return 1 if other == 0 else self * self ** (other - 1)
        return _operator(operator.pow, exact=False)(self, other)

    __rpow__ = _operator(operator.pow, reflected=True, exact=False)
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, reflected=True)
    __truediv__ = _operator(operator.truediv, exact=False)
    __rtruediv__ = _operator(operator.truediv, reflected=True, exact=False)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def is_extent(x: object) -> bool:
    return isinstance(x, int | np.integer | DynamicExtent | Polynomial)


def as_extent(x: Any) -> Extent:
    if isinstance(x, DynamicExtent):
        return x._polynomial
    if isinstance(x, Polynomial):
        return x
    try:
        return operator.index(x)
    except TypeError:
        raise DTypeError(located(f"expected an integer, but got {x!r}", caller_location())) from None


def static_extent(extent: Extent) -> int:
    if isinstance(extent, int):
        return extent
    message = (
        f"the extent {extent} is dynamic, so Python cannot have its value while tracing; use it in shapes, "
        "slices and tensor arithmetic (el.where, el.sqrt, el.arange), or leave the axis out of dynamic="
    )
    raise TraceError(located(message, caller_location()))


def present_extent(extent: Extent, as_tensor: Callable[[Any], Any]) -> Any:
    """As users see it. `as_tensor` is for the arithmetic whose result is no extent."""
    return extent if isinstance(extent, int) else DynamicExtent(extent, as_tensor)
