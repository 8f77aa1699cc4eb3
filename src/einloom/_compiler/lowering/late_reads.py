"""Compute a cheap value again for readers that come much later, where keeping it would hold memory until then.

That is what a backward pass does to the forward one. It reads all four values of a gated layer, but two are enough:

    g = product(x, w)      kept
    u = product(x, v)      kept
    s = silu(g)            computed again from g, which the backward pass reads anyway
    h = multiply(s, u)     computed again from s and u

Only elementwise nodes and gathers are repeated, so the bits are the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from einloom._compiler.lowering.access import Access, Buffer
from einloom._compiler.lowering.nodes import Copy, Node, Product, Repeat
from einloom._ir.extents import upper_bound
from einloom._ops.elementwise import CheckIndex, Pointwise
from einloom._ops.indexing import Gather

_SHORT_WAIT, _LONG_WAIT = 2, 16  # products between two reads
_MOST_REPEATED = 32  # nodes for one value
_SMALLEST = 1 << 16  # bytes
_NEGLIGIBLE = 16  # an operand may be kept for longer if the value is this many times as large


def repeat_for_late_reads(nodes: Sequence[Node], outputs: Iterable[object]) -> list[Node]:
    """The nodes that replace these, some of which it changes."""
    repeater = _Repeater(nodes, set(outputs))
    if not repeater.choose():
        return list(nodes)
    return [each for time, node in enumerate(nodes) for each in repeater.with_operands(node, time)]


def _nbytes(buffer: Buffer) -> int:
    return upper_bound(buffer.size) * buffer.dtype.itemsize


class _Repeater:
    """Times are positions among the nodes. The turn is the time at which the most memory is in use."""

    def __init__(self, nodes: Sequence[Node], outputs: set[object]) -> None:
        self._nodes, self._outputs = nodes, outputs
        self._products_before = [0, *accumulate(isinstance(node.primitive, Product) for node in nodes)]
        self._uses: dict[Buffer, list[int]] = defaultdict(list)
        self._writers: dict[Buffer, list[Node]] = defaultdict(list)
        self._last_write: dict[Buffer, int] = {}
        for time, node in enumerate(nodes):
            for access in (*node.reads, *node.writes):
                if isinstance(access.source, Buffer):
                    self._uses[access.source].append(time)
            for access in node.writes:
                self._writers[access.buffer].append(node)
                self._last_write[access.buffer] = time
        self._turn = self._find_turn()
        self._dropped: set[Buffer] = set()
        self._repeated: set[Buffer] = set()  # those, and what they are made of
        self._copies: dict[Buffer, Buffer] = {}

    def _find_turn(self) -> int:
        changes = [0] * (len(self._nodes) + 1)
        for buffer in self._writers.keys() - self._outputs:
            changes[self._uses[buffer][0]] += _nbytes(buffer)
            changes[self._uses[buffer][-1] + 1] -= _nbytes(buffer)
        in_use = list(accumulate(changes))
        return in_use.index(max(in_use))

    def choose(self) -> bool:
        """Whether there is any buffer that need not be kept over the turn."""
        for buffer in self._writers:
            if (wanted := self._late_read(buffer)) is not None and (parts := self._made_of(buffer, wanted)):
                self._dropped.add(buffer)
                self._repeated |= parts
        return bool(self._dropped)

    def _late_read(self, buffer: Buffer) -> int | None:
        """The time of its first read after the turn, if it has waited long for that."""
        if buffer in self._outputs or _nbytes(buffer) < _SMALLEST:
            return None
        times = self._uses[buffer]
        if any(isinstance(self._nodes[time].primitive, Repeat) for time in times):  # whose body names the buffer
            return None
        for before, after in pairwise(times):
            if before <= self._turn < after:
                return after if self._products_between(before, after) >= _LONG_WAIT else None
        return None

    def _made_of(self, buffer: Buffer, time: int) -> set[Buffer] | None:
        """The buffers to compute again at that time, ending in this one. None if that would cost too much."""
        parts, pending = set[Buffer](), [buffer]
        while pending:
            part = pending.pop()
            if part in parts:
                continue
            parts.add(part)
            if (node := self._cheap_writer(part)) is None or len(parts) > _MOST_REPEATED:
                return None
            operands = [read.source for read in node.reads if isinstance(read.source, Buffer)]
            if any(self._last_write.get(operand, 0) > self._last_write[part] for operand in operands):
                return None
            pending += [operand for operand in operands if not self._is_at_hand(operand, time, _nbytes(buffer))]
        return parts

    def _cheap_writer(self, buffer: Buffer) -> Node | None:
        writers = self._writers.get(buffer, ())
        if len(writers) != 1 or not writers[0].writes[0].is_whole():
            return None
        primitive = writers[0].primitive
        # A copy is there to change the layout, which is too slow to do twice.
        is_cheap = isinstance(primitive, Pointwise | Gather) and not isinstance(primitive, Copy | CheckIndex)
        return writers[0] if is_cheap else None

    def _is_at_hand(self, operand: Buffer, time: int, saved_bytes: int) -> bool:
        if operand in self._dropped:
            return False
        last = self._uses[operand][-1]
        is_kept_anyway = last > self._turn and self._products_between(last, time) <= _SHORT_WAIT
        return is_kept_anyway or _NEGLIGIBLE * _nbytes(operand) <= saved_bytes

    def _products_between(self, start: int, stop: int) -> int:
        return self._products_before[stop] - self._products_before[start]

    def with_operands(self, node: Node, time: int) -> list[Node]:
        """The node, after those that compute its operands again."""
        if time <= self._turn:
            return [node]
        repeats: list[Node] = []
        node.reads = [self._anew(read, repeats) if read.source in self._dropped else read for read in node.reads]
        return [*repeats, node]

    def _anew(self, access: Access, repeats: list[Node]) -> Access:
        """The same access to a second copy of its buffer. The nodes that this needs are added to `repeats`."""
        buffer = access.buffer
        if buffer not in self._copies:
            (writer,) = self._writers[buffer]
            reads = [self._anew(read, repeats) if read.source in self._repeated else read for read in writer.reads]
            self._copies[buffer] = Buffer(buffer.dtype, buffer.size)
            repeats.append(Node(writer.primitive, reads, [writer.writes[0]._replace(source=self._copies[buffer])]))
        return access._replace(source=self._copies[buffer])
