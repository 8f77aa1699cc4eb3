"""What is left of a program's own collective when it runs: buffers that the ranks of a group combine in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Literal, Protocol, TypeAlias

import numpy as np

from einloom._errors import Error
from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType
from einloom._records import record
from einloom._storage.dtypes import Array

# "sum" adds up the ranks' buffers. For the other two, each other's transposes, a buffer has a row for each rank:
# "gather" takes every row from its rank, and "scatter" leaves a rank the sum of its own row, among zeros.
TransferKind: TypeAlias = Literal["sum", "gather", "scatter"]


class RankGroup(Protocol):
    def transfer(self, kind: TransferKind, description: str, buffers: Sequence[Array]) -> None:
        """Raises in every rank unless all give the same description and buffers of the same shapes."""

    def withdraw(self, cause: str) -> None:
        """In place of a transfer, by a rank that has failed. The others raise."""


# A program knows a group only by its number: how far apart its ranks are in the job. So it is the same program in all.
WHOLE_JOB = 1
GROUPS: dict[int, RankGroup] = {}


@record
class Transfer(Primitive):
    name = "transfer"
    foldable = False
    is_effect = True
    kind: TransferKind
    group: int
    description: str = field(repr=False)

    def infer(self, *buffers: TensorType) -> Sequence[TensorType]:
        return buffers

    def reference(self, *arrays: Array) -> list[Array]:
        buffers = [np.array(array, order="C") for array in arrays]
        GROUPS[self.group].transfer(self.kind, self.description, buffers)
        return buffers


class _CompiledCall:
    """The call with transfers that is running. Ranks keep one order, so there is one at a time; its sections nest.

    After a failure it goes on to the transfers at which other ranks wait, and tells each group once. They then fail
    too, so no rank takes what is left in a failed one's memory for a result.
    """

    def __init__(self) -> None:
        self.has_failed = False
        self._depth = 0
        self._told: set[int] = set()

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.has_failed, self._told = False, set()

    def note_failure(self) -> None:
        self.has_failed = self._depth > 0

    def run(self, transfer: Transfer, buffers: Sequence[Array]) -> None:
        self.with_group(transfer.group, lambda group: group.transfer(transfer.kind, transfer.description, buffers))

    def with_group(self, number: int, carry_out: Callable[[RankGroup], None]) -> None:
        """Carries out a transfer, or after a failure withdraws from it."""
        group = GROUPS[number]
        if not self.has_failed:
            try:
                carry_out(group)
            except Error:  # which the whole group has raised
                self.has_failed = True
                self._told.add(number)
                raise
        elif number not in self._told:
            self._told.add(number)
            group.withdraw("has failed earlier in the same call")


COMPILED_CALL = _CompiledCall()
