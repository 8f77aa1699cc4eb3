"""For kernels whose rows come in runs that share an operand, and whose tiles therefore vary in height."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from einloom._backends.cpu.kernels.code import Code, Index, Val, Variable, smaller
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.functions import fma


def equal_runs(
    code: Code, label: Callable[[Index], Val], start: Index, stop: Index, longest: int
) -> Iterator[tuple[Val, Val]]:
    """The first position and the length of each run of equal labels. A longer one is cut."""
    end = Variable(code.index(start))
    for _ in code.repeat_while(lambda: end.get() < stop):
        first = end.get()
        bound, own = smaller(first + longest, stop), label(first)

        def goes_on(bound: Val = bound, own: Val = own) -> Val:
            more: Val = (end.get() < bound) & label(smaller(end.get(), bound - 1)).equals(own)
            return more

        for _ in code.repeat_while(goes_on):
            end.set(end.get() + 1)
        yield first, end.get() - first


def rows_of_tile(code: Code, count: Index, heights: Sequence[int]) -> Iterator[list[Index]]:
    """A branch for each height, tallest first, of which the least that holds `count` rows runs.

    Each gives the numbers of its rows. A spare row repeats the last.
    """
    for height, shorter in zip(heights, (*heights[1:], 0)):
        fits = (count > shorter) & (count <= height if height < heights[0] else True)
        for _ in code.when(fits):
            yield [smaller(row, count - 1) for row in range(height)]


def add_outer_product(sums: Sequence[Variable], rows: Sequence[Pointer], depth: Index, vector: Val) -> None:
    """One step of each row's chain of multiply-adds. The chain is the same in a tile of any shape."""
    for total, row in zip(sums, rows):
        total.set(fma(row.at(depth).load().splat(vector.lanes), vector, total.get()))
