"""The matmul planner, which every back end shares. It looks at shapes and strides only."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from einloom._errors import ShapeError
from einloom._ir.extents import Extent, Shape, contiguous_strides, upper_bound


class MatmulPlan(NamedTuple):
    """`[m, k] @ [k, n]` for each entry of `batch`. Strides count elements, and are 0 where an operand broadcasts."""

    m: Extent
    k: Extent
    n: Extent
    batch: Shape
    left_strides: Shape
    right_strides: Shape

    def offsets(self) -> tuple[list[Extent], list[Extent]]:
        """Where each entry's left and right matrices start, for a batch of static shape."""
        entries = list(itertools.product(*[range(upper_bound(extent)) for extent in self.batch]))
        left, right = [
            [sum(i * stride for i, stride in zip(entry, strides)) for entry in entries]
            for strides in (self.left_strides, self.right_strides)
        ]
        return left, right


def plan_matmul(
    left: Shape, right: Shape, left_strides: Shape | None = None, right_strides: Shape | None = None
) -> MatmulPlan:
    """Plan `left @ right` with NumPy's broadcasting. Operands are contiguous unless their strides are given."""
    if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
        raise ShapeError(f"matmul: {list(left)} @ {list(right)} is not [..., m, k] @ [..., k, n]")
    rank = max(len(left), len(right)) - 2

    def batch_axes(shape: Shape, strides: Shape | None) -> list[tuple[Extent, Extent]]:
        own = zip(shape[:-2], strides or contiguous_strides(shape))
        return [(1, 0)] * (rank + 2 - len(shape)) + [(extent, 0 if extent == 1 else step) for extent, step in own]

    of_left, of_right = batch_axes(left, left_strides), batch_axes(right, right_strides)
    if any(a != b and 1 not in (a, b) for (a, _), (b, _) in zip(of_left, of_right)):
        raise ShapeError(f"matmul: the batch axes of {list(left)} @ {list(right)} do not broadcast")
    batch = tuple(b if a == 1 else a for (a, _), (b, _) in zip(of_left, of_right))
    return MatmulPlan(left[-2], left[-1], right[-1], batch, tuple(s for _, s in of_left), tuple(s for _, s in of_right))
