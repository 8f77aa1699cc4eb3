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

        def starts(strides: Shape) -> list[Extent]:
            return [sum(i * stride for i, stride in zip(entry, strides)) for entry in entries]

        return starts(self.left_strides), starts(self.right_strides)


def plan_matmul(
    left: Shape, right: Shape, left_strides: Shape | None = None, right_strides: Shape | None = None
) -> MatmulPlan:
    """Plan `left @ right` with NumPy's broadcasting. Operands are contiguous unless their strides are given."""
    if min(len(left), len(right)) < 2 or left[-1] != right[-2]:
        raise ShapeError(f"matmul: {list(left)} @ {list(right)} is not [..., m, k] @ [..., k, n]")
    rank = max(len(left), len(right)) - 2
    left_extents, left_steps = _batch_axes(left, left_strides, rank)
    right_extents, right_steps = _batch_axes(right, right_strides, rank)
    if any(a != b and 1 not in (a, b) for a, b in zip(left_extents, right_extents)):
        raise ShapeError(f"matmul: the batch axes of {list(left)} @ {list(right)} do not broadcast")
    batch = tuple(b if a == 1 else a for a, b in zip(left_extents, right_extents))
    return MatmulPlan(left[-2], left[-1], right[-1], batch, left_steps, right_steps)


def _batch_axes(shape: Shape, strides: Shape | None, rank: int) -> tuple[Shape, Shape]:
    """An operand's extents and strides along `rank` batch axes, of which it may lack the first."""
    extents, missing = shape[:-2], rank - len(shape[:-2])
    steps = tuple(0 if extent == 1 else step for extent, step in zip(extents, strides or contiguous_strides(shape)))
    return (1,) * missing + extents, (0,) * missing + steps
