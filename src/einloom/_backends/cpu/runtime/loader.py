"""Machine code for a kernel: from memory, from the disk cache, or from the generator."""

from __future__ import annotations

import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from einloom._backends import disk_cache
from einloom._backends.cpu.kernels.calling import KERNEL_NAME
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.runtime.native import Library, compile_object, llvm_version
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import Kernel
from einloom._counters import counters

_GENERATOR_SOURCES = "_backends/cpu/**/*.py", "_compiler/lowering/kernels.py", "_ops/*.py", "_ir/*.py", "_storage/*.py"

_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=256)  # outlive their executables, for functions that are jitted again and again


@cache
def _generator_version() -> str:
    package = Path(__file__).parents[3]
    sources = [path.read_bytes() for pattern in _GENERATOR_SOURCES for path in sorted(package.glob(pattern))]
    return hashlib.sha256(b"\0".join(sources)).hexdigest() + llvm_version()


def load_library(description: str, target: Target, write_text: Callable[[], str], names: Sequence[str]) -> Library:
    key = hashlib.sha256(f"{_generator_version()}\n{target}\n{description}".encode()).hexdigest()
    library = _loaded.get(key)
    if library is None:
        object_file = disk_cache.read(key)
        if object_file is None:
            object_file = compile_object(write_text(), target)
            counters.kernels_compiled += 1
            disk_cache.write(key, object_file)
        library = _loaded[key] = Library(object_file, names)
        _recent.append(library)
    return library


def load_kernel(kernel: Kernel, target: Target) -> Library:
    return load_library(repr(kernel), target, lambda: kernel_text(kernel, target), [KERNEL_NAME])
