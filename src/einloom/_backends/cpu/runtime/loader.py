"""Machine code for a kernel: from memory, from the disk cache, or from the generator."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence

from einloom._backends import disk_cache
from einloom._backends.cpu.kernels.calling import KERNEL_NAME
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.runtime.cache_key import COMPILER_SOURCE, cache_key
from einloom._backends.cpu.runtime.native import Library, compile_object
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import Kernel
from einloom._counters import counters

_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=256)  # outlive their executables, for functions that are jitted again and again


def load_library(description: str, target: Target, write_text: Callable[[], str], names: Sequence[str]) -> Library:
    key = cache_key(description, target)
    library = _loaded.get(key)
    if library is None:
        library = _loaded[key] = Library(_object_file(key, target, write_text), names)
        _recent.append(library)
    return library


def _object_file(key: str, target: Target, write_text: Callable[[], str]) -> bytes:
    uses_disk = COMPILER_SOURCE.digest is not None
    if uses_disk and (cached := disk_cache.read(key)) is not None:
        return cached
    object_file = compile_object(write_text(), target)
    counters.kernels_compiled += 1
    if uses_disk and not COMPILER_SOURCE.has_changed():
        disk_cache.write(key, object_file)
    return object_file


def load_kernel(kernel: Kernel, target: Target) -> Library:
    return load_library(repr(kernel), target, lambda: kernel_text(kernel, target), [KERNEL_NAME])
