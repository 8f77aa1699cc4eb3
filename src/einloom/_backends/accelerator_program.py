"""A graph compiled for an accelerator, and run section by section. The rules of residency are here, for all."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

from einloom._backends.cpu.device import CPU
from einloom._backends.driven import Driver, driver_for, has_collectives, run_once, zeros_like
from einloom._backends.residency import Allocation, Resident
from einloom._backends.sections import Runner, Section, SectionCompiler, SectionVariants, Site, cut_into_sections
from einloom._control.collectives import has_own_collectives
from einloom._control.tiny_branches import without_tiny_branches
from einloom._errors import Error
from einloom._ir.extents import Symbol, evaluate
from einloom._ir.graph import Graph
from einloom._ir.types import bind_type
from einloom._ir.value import Value, types_of
from einloom._ops.transfers import COMPILED_CALL
from einloom._storage.dtypes import Array
from einloom._storage.encoding import Encoding
from einloom._storage.storage import Source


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
        if section.site is Site.LOOP:
            return driver_for(self.device, section.graph, self.symbols, spendable, self._compile_body)
        return CPU.compile(section.graph, self.symbols)

    def _compile_body(self, body: Graph, donated: Sequence[int]) -> AcceleratorProgram:
        return AcceleratorProgram(self.device, body, self.symbols, donated)

    def arena_bytes(self, extents: tuple[int, ...]) -> int:
        return max(int(compiled.arena_bytes(extents)) for compiled in self.compiled)

    def prepare(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> AcceleratorCall:
        return AcceleratorCall(self, arguments, extents)


class AcceleratorCall:
    """Each run reads the arguments afresh, and replaces what the results hold."""

    def __init__(self, program: AcceleratorProgram, arguments: Sequence[Source], extents: tuple[int, ...]) -> None:
        self._program = program
        self._bind(arguments, extents)

    def rebind(self, leading: Sequence[Array], extents: tuple[int, ...]) -> None:
        self._bind([*leading, *self._arguments[len(leading) :]], extents)

    def _bind(self, arguments: Sequence[Source], extents: tuple[int, ...]) -> None:
        program, self._arguments, self._extents = self._program, arguments, extents
        self._binding = dict(zip(program.symbols, extents))
        self._stored = [self._resident(type_) for type_ in program.output_types]
        self.results = [
            Value(bind_type(type_, self._binding), None, own) for type_, own in zip(program.output_types, self._stored)
        ]
        self._last_runner: Runner | None = None
        self._uploads: dict[Value, Allocation] = {}  # of operands that live elsewhere

    def _resident(self, like: Any, allocation: Allocation | None = None) -> Resident:
        shape = tuple(evaluate(extent, self._binding) for extent in like.shape)
        return Resident(self._program.device, like.dtype, shape, allocation)

    def run(self) -> None:
        program = self._program
        if program.only_computes and not any(math.prod(result.shape) for result in self._stored):
            for result in self._stored:
                result.hold(Allocation(program.device, None, 0))
            return
        values = dict(zip(program.inputs, self._arguments))
        try:
            with COMPILED_CALL if program.has_transfers else nullcontext():
                self._run_sections(values)
        except BaseException:
            # The traceback keeps this call alive for as long as the caller keeps the error.
            for upload in self._uploads.values():
                upload.free()
            values.clear()
            self._uploads, self._last_runner = {}, None
            raise

    def _run_sections(self, values: dict[Value, Source]) -> None:
        program = self._program
        failures: list[Error] = []
        for number, (section, compiled) in enumerate(zip(program.sections, program.compiled)):
            if section.site is Site.DEVICE:
                failures += filter(None, [self._run_on_device(number, values)])
            else:
                values.update(zip(section.graph.outputs, self._run_from_host(section, compiled, values, failures)))
            for position in section.dying:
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
            return compiled.run(arguments, self._extents, failures)
        try:
            return run_once(compiled, arguments, self._extents)
        except Error as error:
            if not self._program.has_collectives:
                raise
            failures.append(error)
            return zeros_like(section.graph.outputs, self._binding)

    def _run_on_device(self, number: int, values: dict[Value, Source]) -> Error | None:
        program, graph = self._program, self._program.sections[number].graph
        is_last = number == len(program.sections) - 1
        variants: SectionVariants = program.compiled[number]
        encodings = variants.encodings(values[value] for value in graph.inputs)
        runner = (is_last and self._last_runner) or variants.compiled_for(encodings).runner(self._extents)
        inputs = [self._allocation(value, values[value], own) for value, own in zip(graph.inputs, encodings)]
        outputs, failure = runner(inputs, self._spare(program.spendable[number], graph, values))
        if is_last:
            self._last_runner = runner  # so that a device can replay its work
            for result, allocation in zip(self._stored, outputs):
                result.hold(allocation)
        else:
            values.update((value, self._resident(value, own)) for value, own in zip(graph.outputs, outputs))
        if len(program.sections) > 1:
            self._uploads.clear()
        return failure

    def _is_here(self, source: Source) -> bool:
        return isinstance(source, Resident) and source.memory is self._program.device

    def _allocation(self, value: Value, source: Any, encoding: Encoding | None) -> Allocation:
        if self._is_here(source) and (encoding or not source.encoding):
            allocation: Allocation = source.allocation()
            return allocation
        self._uploads[value] = self._program.device.upload_as(source, encoding, into=self._uploads.get(value))
        return self._uploads[value]

    def _spare(self, spendable: list[int], graph: Graph, values: dict[Value, Any]) -> Collection[int]:
        sources = ((position, values[graph.inputs[position]]) for position in spendable)
        return {position for position, source in sources if not self._is_here(source) or source.exclusive}
