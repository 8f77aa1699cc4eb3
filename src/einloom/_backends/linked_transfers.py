"""A program's own collective on a GPU that may have a link to the other ranks' GPUs.

It is a section by itself, since the ranks compare it, and learn of each other's failures, before they send anything.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, cast

import numpy as np

from einloom._backends.driven import Driver
from einloom._backends.links import Link, LinkEnd
from einloom._backends.residency import Resident
from einloom._backends.section_compiler import SectionCompiler
from einloom._errors import Error
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.value import Value
from einloom._ops.transfers import COMPILED_CALL, RankGroup, Transfer, TransferKind
from einloom._storage.dtypes import Array
from einloom._storage.storage import Source, values_on_host


class _LinkedGroup(RankGroup, Protocol):
    """`transfer` in its two steps."""

    def meeting(
        self, description: str, shapes: Collection[tuple[int, ...]], end: LinkEnd | None
    ) -> AbstractContextManager[Link | None]:
        """Raises in every rank unless all give the same description and shapes."""

    def move(self, kind: TransferKind, buffer: Array) -> None:
        """On the host, during a meeting without a link."""


class TransferDriver(Driver):
    def __init__(
        self, device: SectionCompiler, graph: Graph, symbols: Sequence[Symbol], spendable: Sequence[int]
    ) -> None:
        super().__init__(device, graph, symbols)
        self._bodies = []
        operands = self._operation.operands
        self._spendable = {graph.inputs[i] for i in spendable if operands.count(graph.inputs[i]) == 1}

    def _drive(self, operands: list[Source], extents: tuple[int, ...], failures: list[Error]) -> Sequence[Source]:
        transfer, results = cast(Transfer, self._operation.primitive), list(operands)

        def carry_out(group: RankGroup) -> None:
            ranks, shapes = cast(_LinkedGroup, group), [source.shape for source in operands]
            with ranks.meeting(transfer.description, shapes, self._device.link_end) as link:
                for position, (value, source) in enumerate(zip(self._operation.operands, operands)):
                    if link is None:
                        results[position] = array = np.array(values_on_host(source), order="C")
                        ranks.move(transfer.kind, array)
                    else:
                        results[position] = buffer = self._to_overwrite(value, source)
                        link.transfer(transfer.kind, buffer)

        try:
            COMPILED_CALL.with_group(transfer.group, carry_out)
        except Error as error:
            failures.append(error)
        return self._zeros(self._operation.results, extents) if COMPILED_CALL.has_failed else results

    def _to_overwrite(self, value: Value, source: Source) -> Resident:
        device = self._device
        if not (isinstance(source, Resident) and source.memory is device and source.encoding is None):
            return Resident(device, value.dtype, source.shape, device.upload(values_on_host(source)))
        if value in self._spendable and source.exclusive:
            return source
        return Resident(device, value.dtype, source.shape, device.copy(source.allocation()))
