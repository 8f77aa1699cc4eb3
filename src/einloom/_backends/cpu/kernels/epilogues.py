"""What follows a product's sums, whichever way they were made."""

from __future__ import annotations

from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import Index, dot, fitting, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer
from einloom._backends.cpu.kernels.terms import Evaluation
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._compiler.lowering.kernels import ProductKernel
from einloom._compiler.lowering.terms import Ref


class Patch(NamedTuple):
    """The part of a product's result that is worked on at once: some rows of some panels, in one batch `entry`."""

    entry: list[Index]
    top: Index
    height: Index
    panel: Index
    panels: Index
    left: Index
    columns: Index
    numbers: Pointer | None = None  # if the rows are not the result's own in order: which each is

    def result_row(self, row: Index) -> Index:
        """`row` counts from the patch's top. Past its end, it is good only for prefetching."""
        if self.numbers is None:
            return self.top + row
        return self.numbers.at(self.top + smaller(row, self.height - 1)).load()


def finish(
    code: KernelCode, kernel: ProductKernel, patch: Patch, first: Index, rows: Index, results: list[Matrix] | None
) -> None:
    """Without `results`, the products are zeros."""
    lanes = code.target.lanes(kernel.dtype)
    widths = fitting([lanes, 4, 1] if lanes > 4 else [lanes, 1], code.size(kernel.n))
    for row in code.range(0, rows):
        result_row = patch.result_row(first + row)
        for column, width in code.spans(patch.columns, widths):
            position = [*patch.entry, result_row, patch.left + column]
            if results is None:
                sums = [code.constant(0, IN_REGISTER[kernel.dtype], width) for _ in kernel.products]
            else:
                sums = [result.at(row, column).start.load(width) for result in results]
            supplied = {term: sums[number] for term, number in kernel.body.products().items()}
            Evaluation(code, kernel.body, position, len(position) - 1, width, supplied.get).store(kernel.body.stores)


def prefetch_epilogue(code: KernelCode, kernel: ProductKernel, patch: Patch, first: Index, rows: Index) -> None:
    for ref in [*kernel.body.loads(), *(store.target for store in kernel.body.stores)]:
        if ref.strides[-1] == 1 and ref.strides[-2] != 0:
            matrix = matrix_of(code, ref, patch.entry).at(0, patch.left)
            for row in code.range(0, rows):
                line = matrix.at(patch.result_row(first + row))
                for column in code.range(0, patch.columns, CACHE_LINE // ref.dtype.itemsize):
                    line.at(0, column).start.prefetch(level=2)


def matrix_of(code: KernelCode, ref: Ref, entry: list[Index]) -> Matrix:
    *batch, down, across = code.sizes(ref.strides)
    return Matrix(code.pointer(ref).at(dot(entry, batch)), down, across)
