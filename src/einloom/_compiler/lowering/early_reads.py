"""Finish reading a tensor before it is updated, so that the update can be made in its memory.

An update is a copy and then a write into part of it. The copy is dropped if nothing reads the original afterwards,
but fusion moves a read to where its result is needed. For `x.at[i].set(2 * x[j])`:

    row = gather(x, j)               row = gather(x, j)         stored, since the copy now lists it among its reads
    new = multiply(row, 2)           y = copy(x), after row     the last use of x, and so dropped
    y = copy(x)                      new = multiply(row, 2)     fused into the scatter
    y = scatter(new, i)              y = scatter(new, i)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from einloom._compiler.lowering.access import Buffer, fresh
from einloom._compiler.lowering.nodes import Copy, Node
from einloom._ir.extents import upper_bound
from einloom._ops.elementwise import Pointwise
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.reducing import Reduce


def read_before_updates(nodes: Sequence[Node], outputs: Iterable[object]) -> list[Node]:
    """The nodes that replace these, some of which it changes."""
    mover, kept = _Mover(nodes), set(outputs)
    for node in nodes:
        if mover.starts_update(node) and node.reads[0].source not in kept:
            mover.move_reads_before(node)
    return mover.nodes


class _Mover:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = list(nodes)
        self._readers: dict[object, list[Node]] = defaultdict(list)
        self._writers: dict[object, list[Node]] = defaultdict(list)
        for node in nodes:
            self._enter(node)

    def _enter(self, node: Node) -> None:
        for source in dict.fromkeys(read.source for read in node.reads):
            self._readers[source].append(node)
        for write in node.writes:
            self._writers[write.source].append(node)

    def starts_update(self, node: Node) -> bool:
        """Whether it copies a whole buffer for another node to change."""
        if not isinstance(node.primitive, Copy) or not (node.reads[0].is_whole() and node.writes[0].is_whole()):
            return False
        first, *later = self._writers[node.writes[0].source]
        return first is node and any(map(self._changes_part, later)) and node.reads[0].buffer.constant is None

    def _changes_part(self, node: Node) -> bool:
        return isinstance(node.primitive, Scatter | Copy) and self._writers[node.writes[0].source][0] is not node

    def move_reads_before(self, copy: Node) -> None:
        """Unless a read needs the update's result, or storing what was read would cost as much as the copy."""
        table = copy.reads[0].buffer
        readers = [node for node in self._readers[table] if node is not copy and node not in self._writers[table]]
        if not readers:
            return
        positions = {node: i for i, node in enumerate(self.nodes)}
        # A write into part of a tensor stays where it is, so one that comes later needs a copy of what it reads.
        readers = [node for node in readers if not self._changes_part(node) or positions[node] > positions[copy]]
        direct = [node for node in readers if self._changes_part(node)]
        if any(read.source is table for node in direct for read in node.reads[1:]):
            return
        moved = self._with_late_sources([node for node in readers if node not in direct], positions, positions[copy])
        if moved is None:
            return
        results = [node.writes[0] for node in moved if not set(self._readers[node.writes[0].source]) <= moved.keys()]
        results += [node.writes[0] for node in moved if not self._readers[node.writes[0].source]]
        views = [fresh(node.reads[0].dtype, node.reads[0].shape) for node in direct]
        if sum(upper_bound(access.buffer.size) for access in (*results, *views)) >= upper_bound(table.size):
            return

        late = sorted((node for node in moved if positions[node] > positions[copy]), key=positions.__getitem__)
        for node, view in zip(direct, views):
            late.append(Node(Copy(), node.reads[:1], [view]))
            self._enter(late[-1])
            self._readers[table].remove(node)
            self._readers[view.source].append(node)
            node.reads = [view, *node.reads[1:]]
        copy.reads = [*copy.reads, *results, *views]
        for access in (*results, *views):
            self._readers[access.source].append(copy)
        rest = [node for node in self.nodes[positions[copy] :] if node not in moved]
        self.nodes[positions[copy] :] = late + rest

    def _with_late_sources(
        self, readers: Sequence[Node], positions: dict[Node, int], deadline: int
    ) -> dict[Node, None] | None:
        """The readers, and what they need from `deadline` on. None unless each computes a result of its own."""
        found: dict[Node, None] = {}
        pending = list(readers)
        while pending:
            node = pending.pop()
            if node in found:
                continue
            is_alone = len(self._writers[node.writes[0].source]) == 1 and node.writes[0].is_whole()
            if not (is_alone and isinstance(node.primitive, Pointwise | Gather | Reduce)):
                return None
            found[node] = None
            sources = [read.source for read in node.reads if isinstance(read.source, Buffer)]
            pending += [
                writer for source in sources for writer in self._writers[source] if positions[writer] >= deadline
            ]
        return found
