"""Primitives that act on each element. Their operands have one shape; the front end broadcasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from einloom._errors import DTypeError, Location, OutOfRangeError, located
from einloom._ir.builder import current_location, emit, emit_one
from einloom._ir.extents import Extent, Polynomial, Shape
from einloom._ir.primitive import KeepsBlocks, Labels, Linear, NotLinear, Operands, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.rules import all_but, known, present, require
from einloom._ops.shapes import ExtentValue, broadcast, full, map_all, or_zeros
from einloom._ops.threefry import threefry
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import BOOL, FLOATS, INT64, INTEGERS, Array, DType
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Storage

Liftable: TypeAlias = Value | Polynomial | bool | int | float
# From the result and the operands: the derivative with respect to one operand, or None where it is zero.
Slope: TypeAlias = Callable[..., Liftable] | None

NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}
# Here the sigmoid is zero even in float64. Silu's other factor stops at it, or -inf would give NaN.
SILU_FLOOR = -1024.0


def lift(term: Liftable, like: TensorType) -> Value:
    """A number or an extent as a tensor of the type `like`."""
    if isinstance(term, Value):
        return term
    if isinstance(term, Polynomial):
        return broadcast(cast(emit_one(ExtentValue(term)), like.dtype), like.shape, (), like.names)
    return full(term, like)


class Pointwise(Primitive):
    """Computes each result element from the operands' elements at the same position."""

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(self, *map_all(operands, mapped, size))

    def labels(self, *operands: TensorType) -> Labels:
        return all_but(None, *operands)


class Elementwise(Pointwise):
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        accepts: Collection[DType],
        slopes: Sequence[Slope] = (),
        result: DType | None = None,
    ) -> None:
        self.name, self.function, self.accepts, self.slopes, self.result = name, function, accepts, slopes, result

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *terms: Liftable) -> Value:
        like = next(term for term in terms if isinstance(term, Value)).type
        return emit_one(self, *[lift(term, like) for term in terms])

    def infer(self, *operands: TensorType) -> TensorType:
        first = operands[0]
        for operand in operands[1:]:
            require(operand.shape == first.shape and operand.dtype == first.dtype, self, *operands)
            first = first if first.names else operand
        if first.dtype not in self.accepts:
            message = f"{self.name} is not defined for {first}; convert it with astype first"
            raise DTypeError(located(message, current_location()))
        return first if self.result is None else TensorType(self.result, first.shape, first.names)

    def reference(self, *arrays: Array) -> Array:
        dtype = arrays[0].dtype
        computed = self.function(*[array.astype(dtypes.arithmetic(dtype), copy=False) for array in arrays])
        return np.asarray(computed).astype(dtype if self.result is None else self.result, copy=False)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        result = self(*operands)
        pairs = [(t, slope) for t, slope in zip(tangents, self.slopes) if t is not None and slope is not None]
        return [result], [total(_scaled(t, slope(result, *operands)) for t, slope in pairs)]


def _scaled(tangent: Value, slope: Liftable) -> Value:
    if slope == 1:
        return tangent
    return negative(tangent) if slope == -1 else scale(tangent, slope)


def total(terms: Iterable[Value | None]) -> Value | None:
    """The sum of values and symbolic zeros."""
    nonzero = [term for term in terms if term is not None]
    return reduce(add, nonzero) if nonzero else None


class _Signed(Elementwise):
    """A sum of its operands with signs, which its slopes give."""

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        pairs = zip(operands, self.slopes)
        return [_scaled(present(cotangents[0]), s()) if s and isinstance(x, Linear) else None for x, s in pairs]


class _Identity(Elementwise, KeepsBlocks):
    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        return [encoding]

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        return [storage]


class _Multiplication(Elementwise):
    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        left, right = operands
        if isinstance(left, Linear):
            return [scale(present(cotangents[0]), known(right)), None]
        return [None, scale(present(cotangents[0]), left)]


class _Division(Elementwise):
    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return [scale(present(cotangents[0]), divide(1, known(operands[1]))), None]


def _scale(a: Array, b: Array) -> Array:
    product = a * b
    return np.where(np.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decay, 1) / (1 + decay))


def _power(x: Array, y: Array) -> Any:
    if x.dtype in FLOATS:
        # Flat copies keep NumPy from taking its square-root short cut, which differs at -0.0 and -inf.
        return np.power(np.append(x, x.dtype.type(1)), np.append(y, y.dtype.type(1)))[:-1].reshape(x.shape)
    # A negative power of an integer is truncated, where NumPy would raise.
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _share_of_extreme(result: Value, own: Value, other: Value) -> Value:
    """1 where `own` alone is the result, and half of that in a tie."""
    return select(equal(own, result), select(equal(other, result), 0.5, full(1, own.type)), 0)


def _silu_slope(_: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return add(gate, scale(x, multiply(gate, subtract(1, gate))))


def _power_base_slope(_: Value, x: Value, y: Value) -> Value:
    return scale(y, power(x, subtract(y, 1)))


_EXTREME_SLOPES = _share_of_extreme, lambda result, a, b: _share_of_extreme(result, b, a)
_PRODUCT_SLOPES: Sequence[Slope] = lambda _, a, b: b, lambda _, a, b: a

add: Elementwise = _Signed("add", np.add, NUMBERS, (lambda *_: 1, lambda *_: 1))
subtract: Elementwise = _Signed("subtract", np.subtract, NUMBERS, (lambda *_: 1, lambda *_: -1))
negative: Elementwise = _Signed("negative", np.negative, NUMBERS, (lambda *_: -1,))
multiply: Elementwise = _Multiplication("multiply", np.multiply, NUMBERS, _PRODUCT_SLOPES)
# A product in which zero beats infinity and NaN. Derivatives use it, so unselected branches contribute nothing.
scale: Elementwise = _Multiplication("scale", _scale, FLOATS, _PRODUCT_SLOPES)
divide: Elementwise = _Division(
    "divide", np.divide, FLOATS, (lambda _, a, b: divide(1, b), lambda y, a, b: negative(divide(y, b)))
)
floor_divide: Elementwise = Elementwise("floor_divide", np.floor_divide, NUMBERS)
remainder: Elementwise = Elementwise(
    "remainder", np.remainder, NUMBERS, (lambda *_: 1, lambda _, a, b: negative(floor_divide(a, b)))
)
power: Elementwise = Elementwise("power", _power, NUMBERS, (_power_base_slope, lambda y, a, b: scale(y, log(a))))
maximum: Elementwise = Elementwise("maximum", np.maximum, dtypes.ALL, _EXTREME_SLOPES)
minimum: Elementwise = Elementwise("minimum", np.minimum, dtypes.ALL, _EXTREME_SLOPES)
absolute: Elementwise = Elementwise("abs", np.abs, NUMBERS, (lambda _, x: sign(x),))
sign: Elementwise = Elementwise("sign", np.sign, NUMBERS)
floor: Elementwise = Elementwise("floor", np.floor, FLOATS)
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, FLOATS, (lambda _, a, b: multiply(copysign(1, a), copysign(1, b)), None)
)
stop_gradient: Elementwise = _Identity("stop_gradient", np.asarray, dtypes.ALL)

exp: Elementwise = Elementwise("exp", np.exp, FLOATS, (lambda y, x: y,))
expm1: Elementwise = Elementwise("expm1", np.expm1, FLOATS, (lambda _, x: exp(x),))
log: Elementwise = Elementwise("log", np.log, FLOATS, (lambda _, x: divide(1, x),))
log1p: Elementwise = Elementwise("log1p", np.log1p, FLOATS, (lambda _, x: divide(1, add(x, 1)),))
log2: Elementwise = Elementwise("log2", np.log2, FLOATS, (lambda _, x: divide(1 / math.log(2), x),))
log10: Elementwise = Elementwise("log10", np.log10, FLOATS, (lambda _, x: divide(1 / math.log(10), x),))
sqrt: Elementwise = Elementwise("sqrt", np.sqrt, FLOATS, (lambda y, x: divide(0.5, y),))
rsqrt: Elementwise = Elementwise(
    "rsqrt", lambda x: 1 / np.sqrt(x), FLOATS, (lambda y, x: multiply(-0.5, multiply(y, multiply(y, y))),)
)
tanh: Elementwise = Elementwise("tanh", np.tanh, FLOATS, (lambda y, x: multiply(subtract(1, y), add(1, y)),))
erf: Elementwise = Elementwise(
    "erf",
    np.frompyfunc(math.erf, 1, 1),
    FLOATS,
    (lambda _, x: multiply(2 / math.sqrt(math.pi), exp(negative(multiply(x, x)))),),
)
sin: Elementwise = Elementwise("sin", np.sin, FLOATS, (lambda _, x: cos(x),))
cos: Elementwise = Elementwise("cos", np.cos, FLOATS, (lambda _, x: negative(sin(x)),))
sigmoid: Elementwise = Elementwise("sigmoid", _sigmoid, FLOATS, (lambda y, x: multiply(y, subtract(1, y)),))
silu: Elementwise = Elementwise("silu", lambda x: np.maximum(x, SILU_FLOOR) * _sigmoid(x), FLOATS, (_silu_slope,))

equal = Elementwise("equal", np.equal, dtypes.ALL, result=BOOL)
not_equal = Elementwise("not_equal", np.not_equal, dtypes.ALL, result=BOOL)
less = Elementwise("less", np.less, dtypes.ALL, result=BOOL)
less_equal = Elementwise("less_equal", np.less_equal, dtypes.ALL, result=BOOL)
bitwise_and = Elementwise("and", np.bitwise_and, BITS)
bitwise_or = Elementwise("or", np.bitwise_or, BITS)
bitwise_xor = Elementwise("xor", np.bitwise_xor, BITS)
invert = Elementwise("invert", np.invert, BITS)
# A count that is negative, or not below the width, shifts every bit out. A signed number keeps its sign to the right.
shift_left = Elementwise("shift_left", np.left_shift, INTEGERS)
shift_right = Elementwise("shift_right", np.right_shift, INTEGERS)
random_bits = Elementwise("random_bits", threefry, {INT64})


@record
class Select(Pointwise):
    name = "where"

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        fits = condition.dtype == BOOL and a.dtype == b.dtype and condition.shape == a.shape == b.shape
        require(fits, self, condition, a, b)
        return TensorType(a.dtype, a.shape, a.names or b.names or condition.names)

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        condition, a, b = operands
        return emit(self, *operands), [select(condition, or_zeros(tangents[1], a.type), or_zeros(tangents[2], b.type))]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        condition, cotangent = known(operands[0]), present(cotangents[0])
        return [
            None,
            select(condition, cotangent, 0) if isinstance(operands[1], Linear) else None,
            select(condition, 0, cotangent) if isinstance(operands[2], Linear) else None,
        ]


@record
class Cast(Pointwise):
    name = "astype"
    dtype: DType = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape, x.names)

    def reference(self, x: Array) -> Array:
        return dtypes.convert(x, self.dtype)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), [cast(present(tangents[0]), self.dtype) if self.dtype in FLOATS else None]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        if self.dtype not in FLOATS or operands[0].dtype not in FLOATS:
            raise NotLinear
        return [as_cotangent(present(cotangents[0]), operands[0].dtype)]


@record
class CheckIndex(Pointwise):
    """Raises unless each element is in `[low, high]`. A negative one then has `wrap` added."""

    name = "check_index"
    low: Extent
    high: Extent
    wrap: Extent
    subject: str = field(repr=False)
    # Compiled code fails long after the line has run. Equal checks on different lines are still made only once.
    location: Location | None = field(default_factory=current_location, repr=False, compare=False)

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == INT64, self, x)
        return x

    def reference(self, x: Any) -> Any:
        outside = (x < self.low) | (x > self.high)
        if outside.any():
            raise self.error(int(x[outside][0]), self.low, self.high)
        return np.where(x < 0, x + self.wrap, x)

    def error(self, index: int, low: Extent, high: Extent) -> OutOfRangeError:
        allowed = "which is empty" if isinstance(high, int) and high < 0 else f"which takes {low} to {high}"
        return OutOfRangeError(located(f"{index} is out of range for {self.subject}, {allowed}", self.location))


def select(condition: Value, a: Liftable, b: Liftable) -> Value:
    like = a if isinstance(a, Value) else b
    assert isinstance(like, Value)
    return emit_one(Select(), condition, lift(a, like.type), lift(b, like.type))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else emit_one(Cast(dtype), x)


def as_cotangent(x: Value, dtype: DType) -> Value:
    """`x` for an operand of `dtype`, without rounding it to 16 bits."""
    return x if x.dtype == dtype else cast(x, dtypes.arithmetic(dtype))


def widen(x: Value) -> Value:
    """16-bit floats as float32, in which composites compute."""
    return cast(x, dtypes.arithmetic(x.dtype))
