"""Which generator writes which recurrence."""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.recurrence_kernels import RecurrenceKernel


def demand(kernel: RecurrenceKernel, target: Target, size: Resolve) -> Demand:
    raise NotImplementedError


def generate(code: KernelCode, kernel: RecurrenceKernel) -> None:
    raise NotImplementedError
