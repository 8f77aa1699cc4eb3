"""The Tensor class. Its methods are thin over `values`, and the array functions beside it build on both."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from einloom._backends.registry import device_of
from einloom._errors import ShapeError, TraceError, caller_location, located
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._storage.dtypes import BOOL, INTEGERS, Array, as_dtype
from einloom._storage.storage import Storage
from einloom._tensor import devices
from einloom._tensor.inspection import API_VERSIONS
from einloom._tensor.spellings import MissingName, explains_keywords
from einloom._tensor.values import arithmetic, naming, operands, shaping, statistics, subscript, updates
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Axes, Axis, BareTensor, NamesArgument, Operand
from einloom._tensor.values.conversion import converted
from einloom._tensor.values.dynamic import present_extent
from einloom._tensor.values.matmul import matrix_product

_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]


def _operator(function: Callable[[Operand, Operand], Tensor]) -> tuple[_Operator, _Operator]:
    def forward(self: Tensor, other: Operand) -> Any:
        return function(self, other) if operands.is_operand(other) else NotImplemented

    def reflected(self: Tensor, other: Operand) -> Any:
        return function(other, self) if operands.is_operand(other) else NotImplemented

    return forward, reflected


def _elementwise(primitive: ew.Elementwise) -> tuple[_Operator, _Operator]:
    return _operator(lambda a, b: apply(primitive, a, b))


class Tensor(BareTensor):
    """An immutable array that names all of its axes or none. Make one with `el.tensor`."""

    __slots__ = ("__weakref__",)
    __array_priority__ = 100  # so that `array + tensor` is a Tensor

    def __init__(self, value: Value, exact: Value | None = None) -> None:
        if value.wrapped and value.scope is None:
            value = Value(value.type, None, value.stored().share())  # so that donating one tensor spares the other
        value.wrapped = True
        self._value = value
        self._exact = exact

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([present_extent(extent, as_tensor) for extent in self._value.shape])

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._value.names

    @property
    def sizes(self) -> dict[str, int]:
        return _Sizes(zip(self.names or (), self.shape))

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def size(self) -> int:
        size = 1
        for extent in self.shape:
            size = size * extent
        return size

    @property
    def device(self) -> str:
        return device_of(self._value.storage).name

    def to(self, device: str) -> Tensor:
        """The same values on "cpu", "cuda", "cuda:N" or "mlx"."""
        value = devices.placed(self._value, device)
        return self if value is self._value else Tensor(value)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """The array API standard's name for `to`."""
        if stream is not None:
            raise argument_error(f"to_device: streams cannot be chosen, so stream must be None, not {stream!r}")
        return self.to(device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The functions of the array API standard, for libraries that are written against it."""
        if api_version is not None and api_version not in API_VERSIONS:
            raise argument_error(f"the array API version {api_version!r} is not one of {', '.join(API_VERSIONS)}")
        return importlib.import_module("einloom._array_api")  # by name, since it is built on this class

    if not TYPE_CHECKING:  # a type checker would take it for a promise of any name

        def __getattr__(self, name: str) -> Any:
            raise MissingName("Tensor", name)

    def _stored(self, use: str, way_out: str = "return it from the function and look at it outside") -> Storage:
        if self._value.scope is not None:
            message = f"{use} needs the values of {self._value.type}, but it is being traced and has none; {way_out}"
            raise TraceError(located(message, caller_location()))
        return self._value.stored()

    def numpy(self) -> Array:
        """The values as a read-only array."""
        array = self._stored("converting to NumPy").view().view()
        array.flags.writeable = False
        return array

    def item(self) -> Any:
        return self._only_element("item()", "use it as a tensor, or mark the argument static")

    def _only_element(self, use: str, way_out: str) -> Any:
        array = self._stored(use, way_out).view()
        if array.size != 1:
            raise operands.shape_error(
                f"{use} needs one element, but {self._value.type} has {array.size}; reduce it first"
            )
        return array.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        storage = self._stored("DLPack")
        return device_of(storage).export(storage, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return device_of(self._value.storage).dlpack_device(self._value.storage)

    def __bool__(self) -> bool:
        return bool(
            self._only_element(
                "Python control flow", "use el.where, el.cond or el.while_loop, or mark the argument static"
            )
        )

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype not in INTEGERS or self.ndim:
            raise operands.dtype_error(f"only an integer scalar can stand for an int, not {self._value.type}")
        return int(self._only_element("a size or a slice", "use el.dynamic_slice, or mark the argument static"))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if self._value.storage is None:
            return f"Tensor({self._value.type}, {'donated' if self._value.scope is None else 'traced'})"
        values = np.array2string(self.numpy(), separator=", ")
        where = "" if self.device == "cpu" else f" on {self.device}"
        return f"Tensor({self._value.type}{where},{chr(10) if self.ndim > 1 else ' '}{values})"

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), self.names, None, self.device)

    def __len__(self) -> int:
        if not self.ndim:
            raise operands.dtype_error("a scalar has no length")
        return self.shape[0].__index__()

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, element: Operand) -> bool:
        return operands.is_operand(element) and bool((self == element).any())

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(subscript.getitem(self._value, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise operands.dtype_error("tensors are immutable; write x = x.at[index].set(value)")

    @property
    def at(self) -> updates.At[Tensor]:
        """`x.at[index].set(value)` is `x` with `value` where `x[index]` reads."""
        return updates.At(self._value, Tensor)

    __add__, __radd__ = _elementwise(ew.add)
    __sub__, __rsub__ = _elementwise(ew.subtract)
    __mul__, __rmul__ = _elementwise(ew.multiply)
    __truediv__, __rtruediv__ = _elementwise(ew.divide)
    __floordiv__, __rfloordiv__ = _elementwise(ew.floor_divide)
    __mod__, __rmod__ = _elementwise(ew.remainder)
    __and__, __rand__ = _elementwise(ew.bitwise_and)
    __or__, __ror__ = _elementwise(ew.bitwise_or)
    __xor__, __rxor__ = _elementwise(ew.bitwise_xor)
    __lshift__, __rlshift__ = _elementwise(ew.shift_left)
    __rshift__, __rrshift__ = _elementwise(ew.shift_right)
    __lt__, __gt__ = _elementwise(ew.less)
    __le__, __ge__ = _elementwise(ew.less_equal)
    __eq__: _Operator = _elementwise(ew.equal)[0]  # type: ignore[assignment]
    __ne__: _Operator = _elementwise(ew.not_equal)[0]  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    __pow__, __rpow__ = _operator(lambda a, b: wrap(arithmetic.power(a, b)))
    __matmul__, __rmatmul__ = _operator(lambda a, b: Tensor(matrix_product(a, b)))

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return apply(ew.floor_divide, other, self), apply(ew.remainder, other, self)

    def __neg__(self) -> Tensor:
        return apply(ew.negative, self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return self if self.dtype == BOOL else apply(ew.absolute, self)

    def __invert__(self) -> Tensor:
        return apply(ew.invert, self)

    def astype(self, dtype: Any) -> Tensor:
        value = ew.cast(self._exact or self._value, as_dtype(dtype))
        return Tensor(value)

    def reshape(self, *shape: Any) -> Tensor:
        return Tensor(shaping.reshape(self, shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> Tensor:
        return Tensor(shaping.transpose(self, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self) -> Tensor:
        return Tensor(shaping.transpose(self))

    @property
    def mT(self) -> Tensor:
        return Tensor(shaping.matrix_transpose("mT", self))

    def named(self, *names: str) -> Tensor:
        """The same values with these axis names."""
        return Tensor(naming.named(self._value, names))

    def unnamed(self) -> Tensor:
        return Tensor(naming.named(self._value, None))

    def rename(self, /, **new_names: str) -> Tensor:
        return Tensor(naming.rename(self._value, new_names))

    def split_axis(self, axis: Axis, /, **sizes: int) -> Tensor:
        """Replace an axis by several, the first varying slowest. One size may be -1."""
        return Tensor(naming.split_axis(self._value, axis, sizes))

    def merge_axes(self, axes: Sequence[Axis], name: str) -> Tensor:
        """Replace axes by one, the first varying slowest. It takes the place of the leftmost."""
        return Tensor(naming.merge_axes(self._value, axes, name))

    def expand(self, /, **sizes: int) -> Tensor:
        """Repeat the values along new axes, which go last."""
        return Tensor(naming.expand(self._value, sizes))

    def expand_like(self, other: Tensor) -> Tensor:
        """Repeat the values along the axes of `other` that this tensor lacks."""
        return Tensor(naming.expand_like(self._value, other))

    # `out` is there because NumPy passes out=None when np.sum and its like are given a tensor. Any other is refused.

    @explains_keywords
    def sum(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.sum(self, axis, dtype, keepdims=keepdims))

    @explains_keywords
    def mean(self, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.mean(self, axis, dtype, keepdims=keepdims))

    @explains_keywords
    def var(
        self,
        axis: Axes = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        out: None = None,
        correction: float | None = None,
    ) -> Tensor:
        ddof = statistics.degrees_lost("var", ddof, correction)
        return Tensor(statistics.var(self, axis, dtype, ddof=ddof, keepdims=keepdims))

    @explains_keywords
    def max(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.max(self, axis, keepdims=keepdims))

    @explains_keywords
    def min(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.min(self, axis, keepdims=keepdims))

    @explains_keywords
    def any(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.any(self, axis, keepdims=keepdims))

    @explains_keywords
    def all(self, axis: Axes = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.all(self, axis, keepdims=keepdims))

    @explains_keywords
    def argmax(self, axis: Axis | None = None, *, keepdims: bool = False, out: None = None) -> Tensor:
        return Tensor(statistics.argmax(self, axis, keepdims=keepdims))

    @explains_keywords
    def cumsum(self, axis: Axis | None = None, dtype: Any = None, *, out: None = None) -> Tensor:
        return Tensor(statistics.cumsum(self, axis, dtype))


def tensor(data: Any, names: NamesArgument = None, dtype: Any = None, device: str | None = None) -> Tensor:
    """A tensor with a copy of `data`. An array keeps its dtype; Python floats become float32."""
    return Tensor(converted(data, names, dtype, device))


tensor.__module__ = "einloom"  # a pickled tensor names this function, and only its public name stays for good


def wrap(bare: BareTensor) -> Tensor:
    return Tensor(bare._value, bare._exact)


def as_tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(operands.as_bare(x))


def apply(primitive: ew.Elementwise, *given: Operand) -> Tensor:
    """An elementwise primitive, on operands that are promoted and aligned first."""
    return wrap(arithmetic.apply(primitive, *given))


class _NoSuchAxis(ShapeError, KeyError):
    __str__ = Exception.__str__


class _Sizes(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise _NoSuchAxis(f'there is no axis "{name}" among {list(self)}')
