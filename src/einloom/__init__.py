"""einloom: a tensor compiler and runtime for transformers, with named axes."""

# ruff: noqa: F405
import importlib as _importlib
import typing as _typing

from einloom import (
    _forking,  # noqa: F401 (a fork must wait even for the first of the imports below)
    _launcher,
)

if _typing.TYPE_CHECKING:
    from einloom import debug, families, linalg, models, nn, optim, parallel, random, tree
    from einloom._api import *  # noqa: F403
    from einloom._array_api import __array_namespace_info__ as __array_namespace_info__
    from einloom._formats.tree_file import load, save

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
    "argmin",
    "argsort",
    "asarray",
    "astype",
    "bfloat16",
    "bitwise_left_shift",
    "bitwise_right_shift",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "checkpoint",
    "clip",
    "compile",
    "concat",
    "cond",
    "contract",
    "cos",
    "count_nonzero",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "custom_jvp",
    "custom_op",
    "custom_vjp",
    "debug",
    "diff",
    "dot_general",
    "dynamic_slice",
    "dynamic_update",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "erf",
    "exp",
    "expand_dims",
    "eye",
    "families",
    "finfo",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "from_dlpack",
    "full",
    "full_like",
    "grad",
    "grouped_contract",
    "hessian",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "isfinite",
    "isin",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linalg",
    "linearize",
    "linspace",
    "load",
    "log",
    "log1p",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "memory_stats",
    "meshgrid",
    "min",
    "minimum",
    "models",
    "moveaxis",
    "nan",
    "newaxis",
    "nn",
    "nonzero",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "parallel",
    "permute_dims",
    "pi",
    "prod",
    "pullback",
    "quantize",
    "random",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "searchsorted",
    "sign",
    "sin",
    "sort",
    "spec",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "stats",
    "std",
    "stop_gradient",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tensor",
    "tensordot",
    "tile",
    "top_k",
    "trace",
    "transpose",
    "tree",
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
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "where",
    "while_loop",
    "with_precision",
    "zeros",
    "zeros_like",
]

_SUBMODULES = ("debug", "families", "linalg", "models", "nn", "optim", "parallel", "random", "tree")

_launcher.end_job_on_uncaught_exceptions()


def _load(name: str) -> _typing.Any:
    """Load each part on first use, so that importing einloom stays quick."""
    if name == "__array_namespace_info__":
        return getattr(_importlib.import_module("einloom._array_api"), name)
    if name not in __all__ and (name.startswith("_") or not hasattr(_importlib.import_module("einloom._api"), name)):
        raise _importlib.import_module("einloom._tensor.spellings").MissingName("einloom", name)
    core = _importlib.import_module("einloom._api")  # always first, so that threads import in one order
    if name in _SUBMODULES:
        return _importlib.import_module(f"einloom.{name}")
    home = _importlib.import_module("einloom._formats.tree_file") if name in ("load", "save") else core
    value = globals()[name] = getattr(home, name)
    return value


if not _typing.TYPE_CHECKING:  # a type checker would take it for a promise of any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted(__all__)
