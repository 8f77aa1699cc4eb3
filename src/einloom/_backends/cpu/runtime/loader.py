"""Machine code for a kernel: from memory, from the disk cache, or from the generator."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from einloom._backends import disk_cache
from einloom._backends.compiling_progress import compile_each
from einloom._backends.cpu.kernels.calling import KERNEL_NAME
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.runtime.cache_key import COMPILER_SOURCE, cache_key
from einloom._backends.cpu.runtime.native import Library, compile_object
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import Kernel
from einloom._counters import counters

_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=256)  # outlive their executables, for functions that are jitted again and again


class _Wanted(NamedTuple):
    key: str
    write_text: Callable[[], str]


def load_library(description: str, target: Target, write_text: Callable[[], str], names: Sequence[str]) -> Library:
    return _load([_Wanted(cache_key(description, target), write_text)], target, names)[0]


def load_kernels(kernels: Sequence[Kernel], target: Target) -> list[Library]:
    wanted = [_Wanted(cache_key(repr(kernel), target), partial(kernel_text, kernel, target)) for kernel in kernels]
    return _load(wanted, target, [KERNEL_NAME])


def _load(wanted: Sequence[_Wanted], target: Target, names: Sequence[str]) -> list[Library]:
    uses_disk = COMPILER_SOURCE.digest is not None
    libraries: dict[str, Library] = {}

    def link(key: str, object_file: bytes) -> None:
        libraries[key] = _loaded[key] = Library(object_file, names)
        _recent.append(libraries[key])

    def compile_one(missing: _Wanted) -> None:
        object_file = compile_object(missing.write_text(), target)
        counters.kernels_compiled += 1
        if uses_disk and not COMPILER_SOURCE.has_changed():
            disk_cache.write(missing.key, object_file)
        link(missing.key, object_file)

    for key, _ in wanted:
        if (library := _loaded.get(key)) is not None:
            libraries[key] = library
        elif uses_disk and (object_file := disk_cache.read(key)) is not None:
            link(key, object_file)
    compile_each(compile_one, [each for each in wanted if each.key not in libraries])
    return [libraries[key] for key, _ in wanted]
