"""The names that `einloom` itself offers. It loads them when the first is used."""

# mypy: implicit-reexport
# ruff: noqa: F401
from einloom._counters import stats
from einloom._errors import (
    CheckpointError,
    DataError,
    DeviceError,
    DifferentiationError,
    Error,
    ShapeError,
    ShardingError,
    TraceError,
)
from einloom._quantisers.tensors import quantize
from einloom._tensor.arithmetic import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    maximum,
    minimum,
    nextafter,
    real,
    reciprocal,
    round,
    rsqrt,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    stop_gradient,
    tan,
    tanh,
    trunc,
    where,
)
from einloom._tensor.constants import (
    bfloat16,
    bool,
    e,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)
from einloom._tensor.contraction import contract, dot_general, matmul, tensordot, vecdot
from einloom._tensor.converting import asarray, astype, from_dlpack
from einloom._tensor.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from einloom._tensor.datatypes import can_cast, finfo, iinfo, isdtype, result_type
from einloom._tensor.devices import memory_stats
from einloom._tensor.einsum import einsum
from einloom._tensor.grouped import grouped_contract
from einloom._tensor.indexing import dynamic_slice, dynamic_update, scatter_add, take, take_along_axis
from einloom._tensor.operators import (
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    divide,
    equal,
    floor_divide,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    remainder,
    subtract,
)
from einloom._tensor.rearranging import (
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    repeat,
    roll,
    squeeze,
    tile,
    unstack,
)
from einloom._tensor.searching import isin, searchsorted
from einloom._tensor.sets import nonzero, unique_all, unique_counts, unique_inverse, unique_values
from einloom._tensor.shaping import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    pad,
    reshape,
    split,
    stack,
    transpose,
)
from einloom._tensor.sorting import argsort, sort
from einloom._tensor.statistics import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    top_k,
    var,
)
from einloom._tensor.tensor import Tensor, tensor
from einloom._transforms.control_flow import checkpoint, cond, scan, while_loop
from einloom._transforms.custom_derivatives import custom_jvp, custom_vjp
from einloom._transforms.custom_operations import LINEAR, custom_op
from einloom._transforms.derivatives import grad, jvp, value_and_grad, vjp
from einloom._transforms.jacobians import hessian, jacfwd, jacrev
from einloom._transforms.jit import jit
from einloom._transforms.linear_programs import linearize, pullback
from einloom._transforms.precision import with_precision
from einloom._transforms.programs import Executable, Program, compile, spec, trace
from einloom._transforms.vmap import vmap
