"""The name under which machine code is cached. It covers everything that the code depends on."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

from einloom._backends.cpu.runtime.native import llvm_version
from einloom._backends.cpu.target import Target
from einloom._errors import Error

PACKAGE = Path(__file__).parents[3]
# The generators, how their text is compiled, and all that they import.
GENERATOR_SOURCES = (
    "_backends/cpu/arm_features.py",
    "_backends/cpu/kernels/**/*.py",
    "_backends/cpu/runtime/native.py",
    "_backends/cpu/target.py",
    "_compiler/lowering/*kernels.py",
    "_compiler/lowering/terms.py",
    "_errors.py",
    "_forking.py",
    "_integers.py",
    "_ir/**/*.py",
    "_ops/**/*.py",
    "_storage/**/*.py",
)


def digest_of_generators(package: Path) -> str:
    digest = hashlib.sha256()
    for pattern in GENERATOR_SOURCES:
        paths = sorted(package.glob(pattern))
        if not paths:  # edits to what it stood for would go unseen, and stale machine code would run
            raise Error(f"the kernel cache's key needs {pattern}, which {package} lacks; reinstall einloom")
        for path in paths:
            digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest()


@cache
def generator_version() -> str | None:
    """None where einloom runs without its source, as in a frozen application. No key can vouch for code then."""
    if not Path(__file__).with_suffix(".py").is_file():
        return None
    return digest_of_generators(PACKAGE) + llvm_version()


def cache_key(description: str, target: Target) -> str:
    return hashlib.sha256(f"{generator_version()}\n{target}\n{description}".encode()).hexdigest()
