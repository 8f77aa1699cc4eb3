"""The name under which machine code or a program is cached. It covers everything that they depend on."""

from __future__ import annotations

import sys

import ml_dtypes
import numpy as np

from einloom._backends.cpu.runtime.native import llvm_version
from einloom._backends.cpu.target import Target
from einloom._backends.own_source import OwnSource

# The compiler, the generators, and all that they import.
COMPILER_SOURCE = OwnSource(
    [
        *("_backends/cpu", "_compiler", "_control", "_ir", "_ops", "_passes", "_storage"),
        *("_counters.py", "_errors.py", "_forking.py", "_integers.py", "_launcher.py", "_records.py", "_trees.py"),
    ]
)


def cache_key(description: str, target: Target) -> str:
    """Constants are folded by NumPy, so its version counts too."""
    versions = COMPILER_SOURCE.digest, llvm_version(), np.__version__, ml_dtypes.__version__, sys.hexversion
    return f"{versions}\n{target}\n{description}"
