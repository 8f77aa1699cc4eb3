"""What `x.__array_namespace__()` gives: the array API standard's main namespace, without complex numbers.

Nearly all are the functions of `einloom` itself. Code that is written for the standard cannot name a new axis, so the
three that would insist on a name drop the others instead.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from einloom._api import (
    abs,
    all,
    any,
    arange,
    argmax,
    argmin,
    argsort,
    asarray,
    astype,
    bitwise_left_shift,
    bitwise_right_shift,
    bool,
    broadcast_arrays,
    broadcast_shapes,
    can_cast,
    concat,
    cos,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    diff,
    e,
    empty,
    empty_like,
    exp,
    eye,
    finfo,
    flip,
    float32,
    float64,
    floor,
    from_dlpack,
    full,
    full_like,
    iinfo,
    inf,
    int8,
    int16,
    int32,
    int64,
    isdtype,
    isfinite,
    isin,
    linspace,
    log,
    log1p,
    matmul,
    matrix_transpose,
    max,
    maximum,
    mean,
    meshgrid,
    min,
    minimum,
    moveaxis,
    nan,
    newaxis,
    nonzero,
    ones,
    ones_like,
    permute_dims,
    pi,
    prod,
    repeat,
    reshape,
    result_type,
    roll,
    searchsorted,
    sign,
    sin,
    sort,
    sqrt,
    squeeze,
    std,
    sum,
    take,
    take_along_axis,
    tanh,
    tensordot,
    tile,
    tril,
    triu,
    uint8,
    uint16,
    uint32,
    uint64,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
    unstack,
    var,
    vecdot,
    where,
    zeros,
    zeros_like,
)
from einloom._storage.dtypes import FLOATS
from einloom._tensor import arithmetic, rearranging, shaping
from einloom._tensor.inspection import API_VERSIONS, __array_namespace_info__
from einloom._tensor.tensor import Tensor, as_tensor
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import as_shape

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "astype",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "clip",
    "concat",
    "conj",
    "cos",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "e",
    "empty",
    "empty_like",
    "exp",
    "expand_dims",
    "eye",
    "finfo",
    "flip",
    "float32",
    "float64",
    "floor",
    "from_dlpack",
    "full",
    "full_like",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "isfinite",
    "isin",
    "linspace",
    "log",
    "log1p",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "nan",
    "newaxis",
    "nonzero",
    "ones",
    "ones_like",
    "permute_dims",
    "pi",
    "prod",
    "real",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "searchsorted",
    "sign",
    "sin",
    "sort",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tensordot",
    "tile",
    "tril",
    "triu",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "var",
    "vecdot",
    "where",
    "zeros",
    "zeros_like",
]

__array_api_version__ = API_VERSIONS[-1]


def broadcast_to(x: Operand, /, shape: Any) -> Tensor:
    given = as_tensor(x)
    return (
        given if as_shape("broadcast_to", shape) == given._value.shape else shaping.broadcast_to(given.unnamed(), shape)
    )


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Tensor:
    """Wider limits do not widen the result."""
    given = as_tensor(x)
    clipped = arithmetic.clip(given, min, max)
    is_widened = clipped.dtype != given.dtype and (clipped.dtype in FLOATS) == (given.dtype in FLOATS)
    return clipped.astype(given.dtype) if is_widened else clipped


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    return rearranging.expand_dims(as_tensor(x).unnamed(), axis)


def stack(arrays: Iterable[Operand], /, *, axis: int = 0) -> Tensor:
    return shaping.stack([Tensor(value).unnamed() for value in shaping.in_one_order("stack", arrays)], axis)


def real(x: Operand, /) -> Tensor:
    """Every number here is real."""
    return as_tensor(x)


def conj(x: Operand, /) -> Tensor:
    return as_tensor(x)
