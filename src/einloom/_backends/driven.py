"""Loops and branches that Python drives, where an accelerator cannot. Each body is a program of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import numpy as np

from einloom._backends.cpu.device import CPU
from einloom._backends.device import Runnable
from einloom._backends.section_compiler import SectionCompiler
from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._errors import Error
from einloom._ir.builder import build, emit
from einloom._ir.extents import Binding, Symbol, evaluate
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType
from einloom._ir.value import Value, scalar
from einloom._ops.mpi import MpiCall
from einloom._ops.transfers import COMPILED_CALL, Transfer
from einloom._storage.dtypes import INT64
from einloom._storage.storage import Source, Storage, values_on_host

# From a body and the positions of the inputs that it may overwrite.
_CompileBody = Callable[[Graph, Sequence[int]], Runnable]
_Extents = tuple[int, ...]


def has_collectives(graph: Graph) -> bool:
    return any(
        isinstance(p, MpiCall | Transfer) or (isinstance(p, Cond | While) and p.vote) for p in graph.primitives()
    )


def run_once(program: Runnable, arguments: Sequence[Source], extents: _Extents) -> list[Source]:
    call = program.prepare(arguments, extents)
    call.run()
    return [result.stored() for result in call.results]


class Driver(ABC):
    """Runs a section that is one operation.

    If other ranks wait for this one, an error does not stop it. It is added to `failures`, and zeros go on instead.
    """

    _bodies: list[Runnable]

    def __init__(self, device: SectionCompiler, graph: Graph, symbols: Sequence[Symbol]) -> None:
        (self._operation,) = graph.operations
        self._device, self._graph, self._symbols = device, graph, symbols
        self._is_awaited = has_collectives(graph)
        vote = getattr(self._operation.primitive, "vote", None)
        self._vote = vote and CPU.compile(
            build(lambda x: emit(vote, scalar(0, INT64), x), [TensorType(INT64, (2,))]), ()
        )

    def arena_bytes(self, extents: _Extents) -> int:
        return max((body.arena_bytes(extents) for body in self._bodies), default=0)

    def run(self, arguments: Sequence[Source], extents: _Extents, failures: list[Error]) -> list[Source]:
        given = dict(zip(self._graph.inputs, arguments))
        operands = [given[value] if value.scope else value.stored() for value in self._operation.operands]
        results = dict(zip(self._operation.results, self._drive(operands, extents, failures)))
        return [results[output] for output in self._graph.outputs]

    @abstractmethod
    def _drive(self, operands: list[Source], extents: _Extents, failures: list[Error]) -> Sequence[Source]: ...

    def _attempt(
        self, body: Runnable, arguments: Sequence[Source], extents: _Extents, failures: list[Error]
    ) -> list[Source] | None:
        try:
            return run_once(body, arguments, extents)
        except Error as error:
            if not self._is_awaited:
                raise
            failures.append(error)
            return None

    def _decide(self, flag: Source, failures: list[Error]) -> bool | None:
        """None once any rank has failed."""
        has_failed = bool(failures) or (self._is_awaited and COMPILED_CALL.has_failed)
        counts = np.array([values_on_host(flag), has_failed], INT64)
        if self._vote:
            _, summed = run_once(self._vote, [counts], ())
            counts = values_on_host(summed)
        in_favour, failed = counts
        return None if failed else bool(in_favour)

    def _kept(self, operands: Sequence[Source]) -> list[Source]:
        """On the device for all iterations, none of which may overwrite them."""
        storages = [source if isinstance(source, Storage) else Storage(source) for source in operands]
        return [self._device.resident(own, x.dtype).share() for own, x in zip(storages, self._operation.operands)]

    def _zeros(self, like: Sequence[Value], extents: _Extents) -> list[Source]:
        return zeros_like(like, dict(zip(self._symbols, extents)))


def zeros_like(values: Sequence[Value], binding: Binding) -> list[Source]:
    return [np.zeros([evaluate(extent, binding) for extent in value.shape], value.dtype) for value in values]


class _ScanDriver(Driver):
    def __init__(
        self, device: SectionCompiler, graph: Graph, symbols: Sequence[Symbol], scan: Scan, compile_body: _CompileBody
    ) -> None:
        super().__init__(device, graph, symbols)
        self._scan, self._update = scan, scan.as_state_update()
        self._bodies = [compile_body(self._update, range(len(self._update.outputs)))]

    def _drive(self, operands: list[Source], extents: _Extents, failures: list[Error]) -> Sequence[Source]:
        count, operands = self._scan.carries, self._kept(operands)
        stacks = self._zeros(self._operation.results[count:], extents)
        state: list[Source] = [np.zeros((), INT64), *operands[:count], *stacks]
        del stacks
        for _ in range(evaluate(self._scan.length, dict(zip(self._symbols, extents)))):
            following = self._attempt(self._bodies[0], [*state, *operands[count:]], extents, failures)
            state = following or self._zeros(self._update.outputs, extents)
        return state[1:]


class _WhileDriver(Driver):
    def __init__(
        self, device: SectionCompiler, graph: Graph, symbols: Sequence[Symbol], loop: While, compile_body: _CompileBody
    ) -> None:
        super().__init__(device, graph, symbols)
        self._carries, self._bodies = loop.carries, [compile_body(loop.body, range(loop.carries))]

    def _drive(self, operands: list[Source], extents: _Extents, failures: list[Error]) -> Sequence[Source]:
        operands = self._kept(operands)
        state, wholes = operands[: self._carries], operands[self._carries :]
        while self._decide(state[0], failures):
            following = self._attempt(self._bodies[0], [*state, *wholes], extents, failures)
            state = following or self._zeros(self._operation.results, extents)
        return state


class _CondDriver(Driver):
    def __init__(
        self,
        device: SectionCompiler,
        graph: Graph,
        symbols: Sequence[Symbol],
        cond: Cond,
        compile_body: _CompileBody,
        spendable: Collection[Value],
    ) -> None:
        super().__init__(device, graph, symbols)
        operands = self._operation.operands
        donated = [i for i, x in enumerate(operands[1:]) if x in spendable and operands.count(x) == 1]
        self._bodies = [compile_body(branch, donated) for branch in cond.branches]

    def _drive(self, operands: list[Source], extents: _Extents, failures: list[Error]) -> Sequence[Source]:
        verdict, results = self._decide(operands[0], failures), None
        if verdict is not None:
            results = self._attempt(self._bodies[0 if verdict else 1], operands[1:], extents, failures)
        return results or self._zeros(self._operation.results, extents)


def driver_for(
    device: SectionCompiler,
    graph: Graph,
    symbols: Sequence[Symbol],
    spendable: Sequence[int],
    compile_body: _CompileBody,
) -> Driver:
    primitive = graph.operations[0].primitive
    if isinstance(primitive, Scan):
        return _ScanDriver(device, graph, symbols, primitive, compile_body)
    if isinstance(primitive, While):
        return _WhileDriver(device, graph, symbols, primitive, compile_body)
    assert isinstance(primitive, Cond)
    return _CondDriver(device, graph, symbols, primitive, compile_body, {graph.inputs[i] for i in spendable})
