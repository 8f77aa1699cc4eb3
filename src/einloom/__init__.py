"""einloom: a tensor compiler and runtime for transformers, with named axes."""

import importlib as _importlib
import typing as _typing

from einloom import _launcher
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
from einloom._tensor.creation import arange, eye, full, ones, ones_like, tensor, zeros, zeros_like
from einloom._tensor.devices import memory_stats
from einloom._tensor.indexing import dynamic_slice, dynamic_update, scatter_add, take, take_along_axis
from einloom._tensor.shaping import broadcast_to, concat, pad, reshape, split, stack, transpose
from einloom._tensor.statistics import all, any, argmax, cumsum, max, mean, min, sum, top_k, var
from einloom._tensor.tensor import Tensor
from einloom._transforms.control_flow import checkpoint, scan
from einloom._transforms.custom_derivatives import custom_jvp, custom_vjp
from einloom._transforms.custom_operations import LINEAR, custom_op
from einloom._transforms.derivatives import grad, jvp, value_and_grad, vjp
from einloom._transforms.jit import jit
from einloom._transforms.linear_programs import linearize, pullback
from einloom._transforms.programs import Executable, Program, compile, spec, trace
from einloom._transforms.vmap import vmap

if _typing.TYPE_CHECKING:
    from einloom import models, nn, optim, parallel, random, tree
    from einloom._checkpoints.tree_file import load, save

__all__ = [
    "LINEAR",
    "CheckpointError",
    "DataError",
    "DeviceError",
    "DifferentiationError",
    "Error",
    "Executable",
    "Program",
    "ShapeError",
    "ShardingError",
    "Tensor",
    "TraceError",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "broadcast_to",
    "checkpoint",
    "clip",
    "compile",
    "concat",
    "contract",
    "cos",
    "cumsum",
    "custom_jvp",
    "custom_op",
    "custom_vjp",
    "dot_general",
    "dynamic_slice",
    "dynamic_update",
    "einsum",
    "erf",
    "exp",
    "eye",
    "floor",
    "full",
    "grad",
    "isfinite",
    "jit",
    "jvp",
    "linearize",
    "load",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "memory_stats",
    "min",
    "minimum",
    "models",
    "nn",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "parallel",
    "pullback",
    "random",
    "reshape",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "sign",
    "sin",
    "spec",
    "split",
    "sqrt",
    "stack",
    "stats",
    "stop_gradient",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tensor",
    "top_k",
    "trace",
    "transpose",
    "tree",
    "value_and_grad",
    "var",
    "vjp",
    "vmap",
    "where",
    "zeros",
    "zeros_like",
]

_SUBMODULES = ("models", "nn", "optim", "parallel", "random", "tree")

_launcher.end_job_on_uncaught_exceptions()


def __getattr__(name: str) -> _typing.Any:
    """Load the larger parts on first use, so that importing einloom stays quick."""
    if name in _SUBMODULES:
        return _importlib.import_module(f"einloom.{name}")
    if name in ("load", "save"):
        return getattr(_importlib.import_module("einloom._checkpoints.tree_file"), name)
    raise AttributeError(f"module 'einloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
