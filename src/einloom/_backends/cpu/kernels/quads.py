"""ARM's matrix instructions multiply two rows by two outputs. Each operand has one of its two in each half of a vector.

The result is a quad: the first row's sums for both outputs, and then the second row's.
"""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.cpu.kernels.code import Val


def by_halves(first: Val, second: Val) -> list[Val]:
    """The lower halves of two vectors of words, and then their upper halves.

    That makes operands of two rows' words, and quads of two rows' sums. It also turns those quads back into rows.
    """
    return [first.shuffle([0, 1, 4, 5], second), first.shuffle([2, 3, 6, 7], second)]


def by_outputs(first: Val, second: Val) -> list[Val]:
    """Two operands of two outputs each, from two successive words of four outputs."""
    return [first.shuffle([0, 4, 1, 5], second), first.shuffle([2, 6, 3, 7], second)]


def of_rows(first: Val, second: Val) -> Val:
    """A number for each of two rows, in the lanes where a quad has that row."""
    return first.code.vector([first, second]).shuffle([0, 0, 1, 1])


def quads_of(rows: Sequence[Sequence[Val]]) -> list[list[Val]]:
    """From each row's vectors of sums to each two rows' quads."""
    return [
        [quad for both in zip(upper, lower) for quad in by_halves(*both)] for upper, lower in zip(rows[::2], rows[1::2])
    ]


def rows_of(quads: Sequence[Sequence[Val]]) -> list[list[Val]]:
    """The reverse of `quads_of`."""
    rows: list[list[Val]] = []
    for own in quads:
        upper, lower = zip(*[by_halves(*both) for both in zip(own[::2], own[1::2])])
        rows += [list(upper), list(lower)]
    return rows
