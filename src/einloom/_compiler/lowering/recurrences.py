"""The nodes and the kernels that recurrences become."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.lowering.access import Access
from einloom._compiler.lowering.nodes import Node, RegionWriter
from einloom._compiler.lowering.recurrence_kernels import RecurrenceKernel
from einloom._compiler.lowering.steps import StepArguments
from einloom._ir.value import Value
from einloom._ops.recurrence import Recurrence


def add_recurrence(
    writer: RegionWriter, primitive: Recurrence, operands: list[Access], values: Sequence[Value]
) -> list[Access]:
    raise NotImplementedError


def recurrence_kernel(primitive: Recurrence, node: Node, arguments: StepArguments) -> RecurrenceKernel:
    raise NotImplementedError
