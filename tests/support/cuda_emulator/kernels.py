"""A kernel's CUDA C, compiled by g++ and run on the CPU."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
_COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", "-pipe"]
_CHECKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]
_ALIGNED = "-fsanitize=alignment"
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
        subprocess.run([*_COMPILER, "-O2", _HERE / "runtime.cpp", "-o", folder / "runtime.so"], check=True)
        self.runtime = ctypes.CDLL(str(folder / "runtime.so"), ctypes.RTLD_GLOBAL)
        self.runtime.run.restype = ctypes.c_char_p

    def start(self, text, nvrtc_options):
        """Returns a function that waits for the kernel. Like NVRTC, it contracts unless it is told not to."""
        path = self._folder / f"{next(self._numbers)}.so"
        path.with_suffix(".cpp").write_text(text.replace('extern "C" __global__', "__global__") + _EXPORTS)
        options = [
            "-O1",
            "-march=native",
            "-fno-strict-aliasing",
            *(["-ffp-contract=off"] if "--fmad=false" in nvrtc_options else _CONTRACTING),
            "-fno-gnu-unique",
            "-fvisibility-inlines-hidden",
            "-include",
            _HERE / "builtins.h",
        ]
        compiled = path.with_suffix(".o")
        # Linking apart keeps the sanitizer's own library out, in favour of the runtime's handlers.
        process = subprocess.Popen(
            [*_COMPILER, *_CHECKED, _ALIGNED, *options, "-c", path.with_suffix(".cpp"), "-o", compiled]
        )

        def finish():
            require(process.wait() == 0, f"g++ refuses {path.with_suffix('.cpp')}")
            subprocess.run([*_COMPILER, "-Wl,-Bsymbolic", compiled, "-o", path], check=True)
            return Kernel(self.runtime, ctypes.CDLL(str(path)), int(re.search(r"__launch_bounds__\((\d+)", text)[1]))

        return finish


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
