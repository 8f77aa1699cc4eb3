"""A loop of tiny kernels, written one after another into a single function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import Val, Variable
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import InlinedKernel, SerialKernel
from einloom._compiler.lowering.terms import Size

_CYCLES_PER_STEP = 5
_ENDLESS = 1 << 40  # iterations, which makes the call long enough to be interruptible


def demand(
    demand_of: Callable[[Any, Target, Resolve], Demand], kernel: SerialKernel, target: Target, size: Resolve
) -> Demand:
    def of_step(step: InlinedKernel | SerialKernel) -> Demand:
        if isinstance(step, SerialKernel):
            return demand_of(step, target, size)

        def own_size(own: Size) -> int:
            return size(own if isinstance(own, int) else step.arguments[own.number])

        return demand_of(step.kernel, target, own_size)

    steps = list(map(of_step, kernel.body))
    times = _ENDLESS if kernel.times is None else size(kernel.times)
    cost = times * (1 + sum(step.cost + _CYCLES_PER_STEP for step in steps))
    return Demand(1, cost, max((step.scratch for step in steps), default=0))


def generate(write: Callable[[KernelCode, Any], None], code: KernelCode, kernel: SerialKernel) -> None:
    done = Variable(code.index(0))

    def goes_on() -> Val:
        condition = code.is_wanted()
        if kernel.times is not None:
            condition = condition & (done.get() < code.size(kernel.times))
        if kernel.flag is not None:
            condition = condition & code.pointer(kernel.flag).load().equals(kernel.wanted)
        return condition

    for _ in code.repeat_while(goes_on):
        for step in kernel.body:
            if isinstance(step, SerialKernel):
                write(code, step)
                continue
            with code.inlining(step.arguments):
                write(code, step.kernel)
        done.set(done.get() + 1)
