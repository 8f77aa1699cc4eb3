"""Which generator writes which recurrence."""

from __future__ import annotations

from einloom._backends.cpu.kernels import delta_gradient, delta_rule, short_conv
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.recurrence_kernels import RecurrenceKernel, ShortConvKernel


def demand(kernel: RecurrenceKernel, target: Target, size: Resolve) -> Demand:
    if isinstance(kernel, ShortConvKernel):
        return short_conv.demand(kernel, target, size)
    if kernel.gradients is not None:
        return delta_gradient.demand(kernel, target, size)
    return delta_rule.demand(kernel, target, size)


def generate(code: KernelCode, kernel: RecurrenceKernel) -> None:
    if isinstance(kernel, ShortConvKernel):
        short_conv.generate(code, kernel)
    elif kernel.gradients is not None:
        delta_gradient.generate(code, kernel)
    else:
        delta_rule.generate(code, kernel)
