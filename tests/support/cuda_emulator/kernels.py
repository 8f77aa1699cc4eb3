"""A kernel's CUDA C, compiled by g++ and run on the CPU."""

import ctypes
import hashlib
import itertools
import re
import subprocess
from pathlib import Path

from einloom._backends import disk_cache

_HERE = Path(__file__).parent
_COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", "-pipe"]
_CHECKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]
_ALIGNED = "-fsanitize=alignment"
# The runtime's handlers stand in for the sanitizer's library, and this process has the C library loaded already.
_LINKING = ["-nostdlib", "-lgcc", "-Wl,-Bsymbolic"]
_CONTRACTING = ["-ffp-contract=fast", "-fexpensive-optimizations"]  # the second has the pass that fuses
_EXPORTS = """
extern "C" {
extern char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));
void entry(const void* words) { kernel(*(const Words*)words); }
extern const void* const layout[] = {__ehdr_start, _end, (const void*)sizeof(Words)};
}
"""


class Fault(AssertionError):
    """What a real GPU would refuse, or get wrong. It is no einloom error, so nothing can swallow it."""


def require(condition, problem):
    if not condition:
        raise Fault(problem)


class Compiler:
    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self._headers = "".join(path.read_text() for path in sorted(_HERE.glob("*.h")))
        runtime = self._library((_HERE / "runtime.cpp").read_text(), ["-O2"])
        self.runtime = ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
        self.runtime.run.restype = ctypes.c_char_p

    def kernel(self, text, nvrtc_options):
        """Like NVRTC, it contracts unless it is told not to."""
        options = [
            *_CHECKED,
            _ALIGNED,
            *_LINKING,
            "-O1",
            "-march=native",
            "-fno-strict-aliasing",
            *(["-ffp-contract=off"] if "--fmad=false" in nvrtc_options else _CONTRACTING),
            "-fno-gnu-unique",
            "-fvisibility-inlines-hidden",
            "-include",
            _HERE / "builtins.h",
        ]
        library = self._library(text.replace('extern "C" __global__', "__global__") + _EXPORTS, options)
        return Kernel(self.runtime, ctypes.CDLL(library), int(re.search(r"__launch_bounds__\((\d+)", text)[1]))

    def _library(self, source, options):
        """Gives its path. Workers and ranks share what they have compiled through einloom's cache."""
        path = self._folder / f"{next(self._numbers)}.so"
        key = hashlib.sha256(f"{_COMPILER} {options}\n{self._headers}\n{source}".encode()).hexdigest()
        if (cached := disk_cache.read(key)) is not None:
            path.write_bytes(cached)
        else:
            path.with_suffix(".cpp").write_text(source)
            done = subprocess.run([*_COMPILER, path.with_suffix(".cpp"), *options, "-o", path])
            require(done.returncode == 0, f"g++ refuses {path.with_suffix('.cpp')}")
            disk_cache.write(key, path.read_bytes())
        return str(path)


class Kernel:
    def __init__(self, runtime, library, most_threads):
        self._runtime, self._library, self.most_threads, self._runs = runtime, library, most_threads, 0
        *self._module, self.word_bytes = (ctypes.c_int64 * 3).in_dll(library, "layout")

    def run(self, heap, blocks, threads, words):
        """Every other run takes blocks and threads backwards, since a GPU promises no order."""
        self._runs += 1
        parameters, entry = ctypes.create_string_buffer(words), ctypes.cast(self._library.entry, ctypes.c_void_p).value
        fields = (
            entry,
            ctypes.addressof(parameters),
            *self._module,
            *heap.layout,
            len(words),
            blocks,
            threads,
            self._runs % 2,
        )
        fault = self._runtime.run((ctypes.c_int64 * len(fields))(*fields))
        require(fault is None, fault and fault.decode())
