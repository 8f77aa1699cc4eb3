"""A loop of steps that are all tiny becomes one kernel. Handing out each step would take longer than doing it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from einloom._compiler.lowering.access import Buffer, whole
from einloom._compiler.lowering.kernels import InlinedKernel, LoopKernel, ProductKernel, SerialKernel
from einloom._compiler.lowering.step_plan import Homes, in_order
from einloom._compiler.lowering.steps import HostCall, Loop, Step, StepArgument, StepArguments
from einloom._compiler.lowering.terms import Size
from einloom._ir.extents import upper_bound

_MOST_STEPS = 40  # since their code is not shared with equal steps
_ITERATIONS_AT_ONCE = 256
_MOST_ELEMENTS = 1024
_MOST_MULTIPLICATIONS = 16384


def inline_small_loops(steps: Sequence[Step], homes: Homes) -> list[Step]:
    """For steps that have their memory and their waves."""
    return [_inlined(step, step.work, homes) if isinstance(step.work, Loop) else step for step in steps]


def _inlined(step: Step, loop: Loop, homes: Homes) -> Step:
    inside = list(in_order([step]))
    if len(inside) > _MOST_STEPS or not all(map(_is_tiny, inside)):
        work = loop._replace(steps=inline_small_loops(loop.steps, homes))
        return Step(work, step.arguments, step.reads, step.writes)
    arguments = StepArguments()
    if loop.times is not None:
        return Step(_as_kernel(loop, arguments, homes), arguments.listed, step.reads, step.writes)
    # A loop that may never end goes back to the scheduler now and then, which looks out for Ctrl-C.
    stretch = _as_kernel(loop._replace(times=_ITERATIONS_AT_ONCE), arguments, homes)
    inner = Step(stretch, arguments.listed, step.reads, step.writes)
    return Step(loop._replace(steps=[inner]), step.arguments, step.reads, step.writes)


def _is_tiny(step: Step) -> bool:
    def count(sizes: Iterable[Size]) -> int:
        extents: Any = [size if isinstance(size, int) else step.arguments[size.number] for size in sizes]
        return math.prod(upper_bound(extent) for extent in extents)

    match step.work:
        case Loop(gate=gate):
            return gate is None or gate.vote is None
        case LoopKernel(kept, reduced):
            return count(kept + reduced) <= _MOST_ELEMENTS
        case ProductKernel(batch=batch, m=m, n=n, products=products, in_integers=False, grouping=None):
            return sum(count((*batch, m, n, factors.k)) for factors in products) <= _MOST_MULTIPLICATIONS
    return False


def _as_kernel(loop: Loop, arguments: StepArguments, homes: Homes) -> SerialKernel:
    def at_home(argument: StepArgument) -> StepArgument:
        """One pointer for all that share memory lets a value stay in a register from one step to the next."""
        return homes.of(argument) if isinstance(argument, Buffer) else argument

    body: list[InlinedKernel | SerialKernel] = []
    for step in loop.steps:
        assert not isinstance(step.work, HostCall)
        if isinstance(step.work, Loop):
            body.append(_as_kernel(step.work, arguments, homes))
        else:
            body.append(InlinedKernel(step.work, tuple(arguments.add(at_home(own)) for own in step.arguments)))
    kernel = SerialKernel(None if loop.times is None else arguments.size(loop.times), tuple(body))
    if loop.gate is None:
        return kernel
    return kernel._replace(flag=arguments.ref(whole(homes.of(loop.gate.flag), ())), wanted=loop.gate.wanted)
