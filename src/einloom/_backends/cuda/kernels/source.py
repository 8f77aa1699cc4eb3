"""Writing one kernel's CUDA C. Its only parameter is an array of 64-bit words: addresses and extents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from einloom._compiler.lowering.terms import Argument, Ref, Size
from einloom._storage.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INTEGERS

KERNEL_NAME = "kernel"
ERROR_RECORD = Argument(-1)
ERROR_WORDS = 4
IN_REGISTER = {BOOL: "bool", FLOAT64: "double"}
IN_REGISTER |= {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in INTEGERS}
IN_REGISTER |= dict.fromkeys((FLOAT16, BFLOAT16, FLOAT32), "float")
IN_MEMORY = IN_REGISTER | {FLOAT16: "Half", BFLOAT16: "BFloat"}


class CudaModule(NamedTuple):
    text: str
    words: tuple[Size, ...]


@cache
def _library(name: str) -> str:
    return files(__package__).joinpath(f"{name}.cuh").read_text(encoding="utf-8")


class CudaSource:
    def __init__(self, general: bool, *libraries: str) -> None:
        """In a `general` kernel even static sizes are parameters, so that other shapes can use it too."""
        self._general, self._libraries = general, ("elements", *libraries)
        self._words: list[Size] = []
        self._lines: list[str] = []
        self._count = 0
        self.declarations: list[str] = []

    def size(self, size: Size) -> str:
        if isinstance(size, int) and (not self._general or size in (0, 1)):
            return f"{size}ll" if size >= 0 else f"({size}ll)"
        if isinstance(size, int) or size not in self._words:
            self._words.append(size)
            return f"w.at[{len(self._words) - 1}]"
        return f"w.at[{self._words.index(size)}]"

    def product(self, sizes: Sequence[Size]) -> str:
        return "(" + (" * ".join(self.size(size) for size in sizes if size != 1) or "1ll") + ")"

    def dot(self, position: Sequence[str], strides: Sequence[Size]) -> str:
        terms = [f"{i} * {self.size(stride)}" for i, stride in zip(position, strides) if stride != 0 and i != "0"]
        return "(" + (" + ".join(terms) or "0ll") + ")"

    def pointer(self, ref: Ref, position: Sequence[str] = ()) -> str:
        start = f"({IN_MEMORY[ref.dtype]}*){self.size(ref.base)}"
        return f"({start} + {self.size(ref.offset)} + {self.dot(position, ref.strides)})"

    def unravel(self, flat: str, sizes: Sequence[Size]) -> list[str]:
        """Expressions for the position in a row-major grid."""
        position = []
        for axis, size in enumerate(sizes):
            quotient = f"(u64)({flat}) / (u64){self.product(sizes[axis + 1 :])}"
            position.append("0" if size == 1 else f"(i64)({quotient}{f' % (u64){self.size(size)}' if axis else ''})")
        return position

    def position(self, flat: str, sizes: Sequence[Size]) -> list[str]:
        return [index if index == "0" else self.define("i64", index) for index in self.unravel(flat, sizes)]

    def line(self, text: str) -> None:
        self._lines.append(text)

    def define(self, type_: str, expression: str) -> str:
        self._count += 1
        self.line(f"{type_} v{self._count} = {expression};")
        return f"v{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        yield
        self.line("}")

    @contextmanager
    def loop(self, first: str, stop: str, step: str) -> Iterator[str]:
        self._count += 1
        name = f"i{self._count}_"
        first = first if first == "0" else f"opaque({first})"
        with self.block(f"for (i64 {name} = {first}; {name} < {stop}; {name} += {step})"):
            yield name

    def finish(self, threads: int, resident_blocks: int | None = None) -> CudaModule:
        """`threads` is the most that a block will have, which bounds the registers that each may use.

        Unless it is told how many blocks are enough for a multiprocessor, the compiler saves registers for more of
        them, and so keeps few loads on the way at once.
        """
        bounds = f"{threads}, {resident_blocks}" if resident_blocks else threads
        words = f"struct Words {{ i64 at[{max(len(self._words), 1)}]; }};"
        header = f'extern "C" __global__ void __launch_bounds__({bounds}) {KERNEL_NAME}(const Words w) {{'
        parts = [*map(_library, self._libraries), words, *self.declarations, header, *self._lines, "}\n"]
        return CudaModule("\n".join(parts), tuple(self._words) or (0,))
