"""einloom: a tensor compiler and runtime for transformers, with named axes."""

# ruff: noqa: F405
import importlib as _importlib
import typing as _typing

from einloom import (
    _forking,  # noqa: F401 (a fork must wait even for the first of the imports below)
    _launcher,
)

if _typing.TYPE_CHECKING:
    from einloom import families, models, nn, optim, parallel, random, tree
    from einloom._api import *  # noqa: F403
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
    "argsort",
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
    "families",
    "floor",
    "full",
    "grad",
    "grouped_contract",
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
    "quantize",
    "random",
    "reshape",
    "rsqrt",
    "save",
    "scan",
    "scatter_add",
    "sign",
    "sin",
    "sort",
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
    "with_precision",
    "zeros",
    "zeros_like",
]

_SUBMODULES = ("families", "models", "nn", "optim", "parallel", "random", "tree")

_launcher.end_job_on_uncaught_exceptions()


def _load(name: str) -> _typing.Any:
    """Load each part on first use, so that importing einloom stays quick."""
    if name in ("debug", "linalg"):
        return _importlib.import_module(f"einloom.{name}")
    if name not in __all__ and (name.startswith("_") or not hasattr(_importlib.import_module("einloom._api"), name)):
        raise AttributeError(f"module 'einloom' has no attribute {name!r}")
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
