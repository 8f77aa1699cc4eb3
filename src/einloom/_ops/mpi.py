"""MPI's collectives as primitives. They exist only inside compiled programs, and have no NumPy reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Literal, TypeAlias

from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType
from einloom._records import record

LARGEST_COUNT = 2**31 - 1  # MPI counts in a C int

ShardFunction: TypeAlias = Literal["all_reduce", "all_gather"]


@record
class MpiCall(Primitive):
    """`(token, x) -> (token, result)`. All-gather takes equal parts, and stacks them along a new first axis."""

    name = "mpi"
    foldable = False
    function: ShardFunction
    ranks: int
    handles: tuple[int, ...] = field(repr=False)  # the function's address, a datatype, MPI_SUM and the communicator

    def infer(self, token: TensorType, x: TensorType) -> Sequence[TensorType]:
        return token, x if self.function == "all_reduce" else replace(x, shape=(self.ranks, *x.shape), names=None)
