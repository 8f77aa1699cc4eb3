"""A graph compiled for an accelerator, and run section by section. The rules of residency are here, for all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from einloom._backends.cpu.device import CPU
from einloom._backends.driven import Driver, driver_for, has_collectives, run_once, zeros_like
from einloom._backends.linked_transfers import TransferDriver
from einloom._backends.links import Offer
from einloom._backends.residency import Allocation, Resident
from einloom._backends.section_call import SectionCall
from einloom._backends.section_compiler import SectionCompiler, SectionVariants
from einloom._backends.sections import Section, Site, cut_into_sections
from einloom._control.collectives import has_own_collectives
from einloom._control.tiny_branches import without_tiny_branches
from einloom._errors import Error
from einloom._ir.extents import Symbol, evaluate
from einloom._ir.graph import Graph
from einloom._ir.types import bind_type
from einloom._ir.value import Value, types_of
from einloom._ops.transfers import COMPILED_CALL, Transfer
from einloom._storage.storage import Source

_MOST_KEPT, _MOST_KEPT_BYTES = 64, 256 << 20  # of a call's earlier extents, and their results


class AcceleratorProgram:
    def __init__(
        self,
        device: SectionCompiler,
        graph: Graph,
        symbols: Sequence[Symbol],
        donated: Sequence[int] = (),
        once: bool = False,
    ) -> None:
        self.device, self.symbols = device, symbols
        self.output_types = types_of(graph.outputs)
        graph = device.optimise(without_tiny_branches(graph))
        self.inputs = graph.inputs
        self.sections = cut_into_sections(graph, device)
        self.has_collectives = has_collectives(graph)
        self.has_transfers = has_own_collectives(graph)
        self.only_computes = not (self.has_collectives or graph.has_effects)
        kept = set(graph.inputs) - {graph.inputs[position] for position in donated}
        self.spendable = [
            [i for i in section.dying if section.graph.inputs[i] not in kept] for section in self.sections
        ]
        self.compiled = [
            self._compile(section, spendable, once) for section, spendable in zip(self.sections, self.spendable)
        ]

    def _compile(self, section: Section, spendable: list[int], once: bool) -> Any:
        if section.site is Site.DEVICE:
            return SectionVariants(self.device, section.graph, self.symbols, spendable, once)
        if section.site is Site.LOOP and isinstance(section.graph.operations[0].primitive, Transfer):
            return TransferDriver(self.device, section.graph, self.symbols, spendable)
        if section.site is Site.LOOP:
            return driver_for(self.device, section.graph, self.symbols, spendable, self._compile_body)
        return CPU.compile(section.graph, self.symbols)

    def _compile_body(self, body: Graph, donated: Sequence[int]) -> AcceleratorProgram:
        return AcceleratorProgram(self.device, body, self.symbols, donated)

    def offer(self) -> Offer:
        return Offer(self.device.link_end, is_one_section=len(self.sections) == 1)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return max(int(compiled.arena_bytes(extents)) for compiled in self.compiled)

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> AcceleratorCall:
        return AcceleratorCall(self, arguments, extents)


class AcceleratorCall:
    """On a device that replays, it keeps what it has prepared for earlier extents, in case they come again."""

    def __init__(self, program: AcceleratorProgram, arguments: Sequence[Source], extents: tuple[int, ...]) -> None:
        self._program, self._arguments = program, arguments
        self._current = _SizedCall(program, arguments, extents)
        self._earlier: dict[tuple[int, ...], _SizedCall] = {}  # the latest last
        self.results = self._current.results

    def rebind(self, leading: Sequence[Source], extents: tuple[int, ...]) -> None:
        self._arguments = [*leading, *self._arguments[len(leading) :]]
        if self._program.device.replays:
            self._earlier[self._current.extents] = self._current
        if extents in self._earlier:
            self._current = self._earlier.pop(extents)
            self._current.take(self._arguments)
        else:
            self._current = _SizedCall(self._program, self._arguments, extents)
        self.results = self._current.results
        while (
            len(self._earlier) > _MOST_KEPT or sum(own.own_bytes for own in self._earlier.values()) > _MOST_KEPT_BYTES
        ):
            del self._earlier[next(iter(self._earlier))]

    def run(self) -> None:
        self._current.run()


class _SizedCall:
    """Each run reads the arguments afresh, and replaces what the results hold."""

    def __init__(self, program: AcceleratorProgram, arguments: Sequence[Source], extents: tuple[int, ...]) -> None:
        self._program, self.extents = program, extents
        self._binding = dict(zip(program.symbols, extents))
        self._stored = [self._resident(type_) for type_ in program.output_types]
        self.results = [
            Value(bind_type(type_, self._binding), None, own) for type_, own in zip(program.output_types, self._stored)
        ]
        self._has_work = not program.only_computes or any(math.prod(result.shape) for result in self._stored)
        self._last = self._section_call(len(program.sections) - 1)
        self.take(arguments)

    def take(self, arguments: Sequence[Source]) -> None:
        self._arguments, self._last_has_inputs = arguments, False

    @cached_property
    def own_bytes(self) -> int:
        """Of the results that are not in donated memory."""
        given = {argument.identity() for argument in self._arguments if isinstance(argument, Resident)}
        held = {result.identity() for result in self._stored} - given
        return sum(allocation.nbytes for allocation in held if isinstance(allocation, Allocation))

    def _resident(self, like: Any, allocation: Allocation | None = None) -> Resident:
        shape = tuple(evaluate(extent, self._binding) for extent in like.shape)
        return Resident(self._program.device, like.dtype, shape, allocation)

    def _section_call(self, number: int) -> SectionCall:
        program = self._program
        return SectionCall(program.device, program.compiled[number], program.spendable[number], self.extents)

    def run(self) -> None:
        program = self._program
        if not self._has_work:
            for result in self._stored:
                result.hold(Allocation(program.device, None, 0))
            return
        values = {} if self._last_has_inputs else dict(zip(program.inputs, self._arguments))
        try:
            with COMPILED_CALL if program.has_transfers else nullcontext():
                self._run_sections(values)
        except BaseException:
            values.clear()  # the traceback keeps this frame
            self._last.free()
            self._last_has_inputs = False
            raise

    def _run_sections(self, values: dict[Value, Source]) -> None:
        program = self._program
        failures: list[Error] = []
        for number, (section, compiled) in enumerate(zip(program.sections, program.compiled)):
            if section.site is Site.DEVICE:
                failures += filter(None, [self._run_on_device(number, values)])
            else:
                values.update(zip(section.graph.outputs, self._run_from_host(section, compiled, values, failures)))
            for position in section.dying if values else ():
                del values[section.graph.inputs[position]]
            if failures and not program.has_collectives:  # in which other ranks wait for this one
                break
            if failures:
                COMPILED_CALL.note_failure()
        if failures:
            for result in self._stored:
                result.hold(None)
            try:
                raise failures[0]
            finally:
                failures.clear()  # or this frame and the error would keep each other, and the arguments, alive

    def _run_from_host(
        self, section: Section, compiled: Any, values: dict[Value, Source], failures: list[Error]
    ) -> Sequence[Source]:
        arguments = [values[value] for value in section.graph.inputs]
        if isinstance(compiled, Driver):
            return compiled.run(arguments, self.extents, failures)
        try:
            return run_once(compiled, arguments, self.extents)
        except Error as error:
            if not self._program.has_collectives:
                raise
            failures.append(error)
            return zeros_like(section.graph.outputs, self._binding)

    def _run_on_device(self, number: int, values: dict[Value, Source]) -> Error | None:
        sections = self._program.sections
        graph, is_last = sections[number].graph, number == len(sections) - 1
        call = self._last if is_last else self._section_call(number)
        try:
            if not self._last_has_inputs:
                call.take([values[value] for value in graph.inputs])
            outputs, failure = call.run()
        except BaseException:
            call.free()
            raise
        if is_last:
            for result, allocation in zip(self._stored, outputs):
                result.hold(allocation)
        else:
            values.update((value, self._resident(value, own)) for value, own in zip(graph.outputs, outputs))
        if len(sections) == 1:
            self._last_has_inputs = True  # they are the arguments themselves
        else:
            call.forget_sources()
        return failure
