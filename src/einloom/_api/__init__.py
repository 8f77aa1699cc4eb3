"""The names that `einloom` itself offers. It loads them when the first is used."""

# mypy: implicit-reexport
# ruff: noqa: F401, F403
from einloom._api.arrays import *
from einloom._api.control import *
from einloom._api.elementwise import *
from einloom._api.transforms import *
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
    clip,
    cos,
    erf,
    exp,
    floor,
    isfinite,
    log,
    log1p,
    maximum,
    minimum,
    rsqrt,
    sign,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from einloom._tensor.contraction import contract, dot_general, einsum, matmul
from einloom._tensor.creation import arange, eye, full, ones, ones_like, zeros, zeros_like
from einloom._tensor.devices import memory_stats
from einloom._tensor.grouped import grouped_contract
from einloom._tensor.indexing import dynamic_slice, dynamic_update, scatter_add, take, take_along_axis
from einloom._tensor.shaping import broadcast_to, concat, pad, reshape, split, stack, transpose
from einloom._tensor.sorting import argsort, sort
from einloom._tensor.statistics import all, any, argmax, cumsum, max, mean, min, sum, top_k, var
from einloom._tensor.tensor import Tensor, tensor
from einloom._transforms.control_flow import checkpoint, scan
from einloom._transforms.custom_derivatives import custom_jvp, custom_vjp
from einloom._transforms.custom_operations import LINEAR, custom_op
from einloom._transforms.derivatives import grad, jvp, value_and_grad, vjp
from einloom._transforms.jit import jit
from einloom._transforms.linear_programs import linearize, pullback
from einloom._transforms.precision import with_precision
from einloom._transforms.programs import Executable, Program, compile, spec, trace
from einloom._transforms.vmap import vmap
