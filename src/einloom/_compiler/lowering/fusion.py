"""Group nodes into kernels.

First, going backwards, a node moves into the group that holds all of its readers. That makes one loop of an
elementwise chain, and one pass over each row of a softmax or a norm. Then, going forwards, a group merges with
producers that nothing else has needed yet, which gives matmul epilogues and kernels with several results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from einloom._compiler.lowering.access import Access, Buffer, mergeable_runs
from einloom._compiler.lowering.dataflow import Copy, Node, Product, Region, Repeat
from einloom._compiler.lowering.legalize import LONG_REDUCTION
from einloom._ir.extents import Shape, largest_size
from einloom._ops.elementwise import Pointwise, add
from einloom._ops.indexing import Gather, Scatter, index_axes
from einloom._ops.reducing import Reduce
from einloom._ops.rules import other_axes

_MOST_NODES = 64  # keeps LLVM's time linear in the size of the program
_MOST_PRODUCTS = 3
_MOST_SEPARATE_REDUCTIONS = 2  # more would only keep their operands alive for longer

Rows = tuple[Shape, tuple[int, ...]]  # a shape, and the axes of it that are reduced


@dataclass(eq=False)
class Group:
    """Nodes that run as one kernel, over `shape`. Those in `per_row` run once for all of the `reduced` axes."""

    nodes: list[Node]
    shape: Shape | None  # None for a node that has a kernel to itself
    reduced: tuple[int, ...] = ()
    per_row: set[Node] = field(default_factory=set)
    stored: set[Buffer] = field(default_factory=set)
    body: list[Group] = field(default_factory=list)  # of a loop
    open: bool = True  # no other group reads its results yet

    def products(self) -> list[Product]:
        return [node.primitive for node in self.nodes if isinstance(node.primitive, Product)]

    def reads(self) -> Iterator[tuple[Node, int, Access]]:
        for node in self.nodes:
            for position, access in enumerate(node.reads):
                yield node, position, access


def elementwise_reads(node: Node) -> Sequence[Access]:
    """The reads whose element is picked by the loop's own position, and so may be computed on the spot."""
    if isinstance(node.primitive, Copy | Scatter):
        return node.reads[:1]
    return node.reads if isinstance(node.primitive, Pointwise | Reduce) else ()


def group_nodes(region: Region) -> list[Group]:
    """The region's kernels, in an order in which they can run."""
    groups = _Fuser(region).groups()
    for group in groups:
        if isinstance(loop := group.nodes[0].primitive, Repeat):
            group.body = group_nodes(loop.body)
    return groups


class _Fuser:
    def __init__(self, region: Region) -> None:
        self._outputs = set(region.outputs)
        self._nodes = _needed(region)
        self._position = {node: i for i, node in enumerate(self._nodes)}
        self._writers: dict[object, list[Node]] = defaultdict(list)
        self._readers: dict[object, list[tuple[Node, int]]] = defaultdict(list)
        self._group: dict[Node, Group] = {}
        self._rows: dict[Node, Rows] = {}  # for a reduction, and what is computed from its result
        for node in self._nodes:
            for position, access in enumerate(node.reads):
                self._readers[access.source].append((node, position))
            for access in node.writes:
                self._writers[access.source].append(node)

    def groups(self) -> list[Group]:
        for node in self._nodes:
            self._note_rows(node)
        roots = [node for node in reversed(self._nodes) if not self._join_readers(node)]
        for root in reversed(roots):
            self._absorb_producers(self._group[root])
        groups = list(dict.fromkeys(self._group[root] for root in roots))
        for group in groups:
            group.nodes.sort(key=self._position.__getitem__)
            group.stored = {w.buffer for node in group.nodes for w in node.writes if self._escapes(w.buffer, group)}
        return self._in_order(groups)

    def _sole_writer(self, access: Access) -> Node | None:
        writers = self._writers.get(access.source, ())
        return writers[0] if len(writers) == 1 and writers[0].writes[0].is_whole() else None

    def _escapes(self, buffer: Buffer, group: Group) -> bool:
        shared = buffer in self._outputs or len(self._writers[buffer]) > 1 or group.shape is None
        return shared or any(self._group[reader] is not group for reader, _ in self._readers[buffer])

    def _note_rows(self, node: Node) -> None:
        if isinstance(node.primitive, Reduce):
            self._rows[node] = node.reads[0].shape, node.primitive.axes
        elif isinstance(node.primitive, Pointwise):
            for access in elementwise_reads(node):
                writer = self._sole_writer(access)
                if writer in self._rows and writer is not None and access.same_places(writer.writes[0]):
                    self._rows[node] = self._rows[writer]

    def _join_readers(self, node: Node) -> bool:
        """Put the node in its readers' group if it fits there, and else in a new one."""
        written = node.writes[0]
        readers = self._readers[written.source]
        inlinable = isinstance(node.primitive, Pointwise | Gather | Reduce) and self._sole_writer(written) is node
        if inlinable and written.source not in self._outputs and len({self._group[r] for r, _ in readers}) == 1:
            group = self._group[readers[0][0]]
            if group.shape is not None and len(group.nodes) < _MOST_NODES and self._enter(node, group, readers):
                group.nodes.append(node)
                self._group[node] = group
                return True
        self._group[node] = _new_group(node)
        return False

    def _enter(self, node: Node, group: Group, readers: list[tuple[Node, int]]) -> bool:
        written, rows = node.writes[0], self._rows.get(node)
        levels = set()
        for reader, position in readers:
            access = reader.reads[position]
            if position >= len(elementwise_reads(reader)):
                return False
            if access.same_places(written):
                levels.add("full" if _runs_over_all(reader, group) else "row")
            elif rows is not None and _runs_over_all(reader, group) and access.same_places(_spread(written, rows)):
                levels.add("spread")
            else:
                return False
        if levels == {"full"} and not isinstance(node.primitive, Reduce):
            # As an epilogue, a sum of products is stored once, where a row's loop would load every term.
            return not (group.reduced and self._sums_products(node))
        reductions = sum(isinstance(other.primitive, Reduce) for other in group.nodes)
        if levels == {"row"} and isinstance(node.primitive, Reduce) and reductions >= _MOST_SEPARATE_REDUCTIONS:
            return False
        if levels == {"full"}:
            # What looked like the whole loop turns out to be the finishing touch to each row of this reduction.
            if group.reduced or rows is None or any(isinstance(n.primitive, Scatter) for n in group.nodes):
                return False
            group.per_row.update(group.nodes)
            group.shape, group.reduced = rows
        elif "full" in levels or any(isinstance(n.primitive, Scatter) for n in group.nodes):
            return False
        elif "spread" in levels or isinstance(node.primitive, Reduce):
            assert rows is not None
            one_long_row = largest_size(written.shape) == 1 and largest_size(rows[0]) >= LONG_REDUCTION
            if rows != (group.shape, group.reduced or rows[1]) or (one_long_row and "spread" in levels):
                return False
            group.reduced = rows[1]
        group.per_row.add(node)
        return True

    def _sums_products(self, node: Node) -> bool:
        writers = [self._sole_writer(access) for access in node.reads] if node.primitive is add else [None]
        return all(writer and (writer.primitive is add or isinstance(writer.primitive, Product)) for writer in writers)

    def _absorb_producers(self, group: Group) -> None:
        producers = self._producers(group)
        for producer in sorted(producers, key=lambda g: -len(g.products())):
            if producer.open and self._can_merge(producer, group):
                group.nodes += producer.nodes
                group.reduced = group.reduced or producer.reduced
                group.per_row |= producer.per_row
                self._group.update(dict.fromkeys(producer.nodes, group))
            else:
                producer.open = False

    def _producers(self, group: Group) -> list[Group]:
        found = [
            self._group[writer]
            for node, _, access in group.reads()
            for writer in self._writers.get(access.source, ())
            if self._position[writer] < self._position[node]
        ]
        return [producer for producer in dict.fromkeys(found) if producer is not group]

    def _can_merge(self, producer: Group, group: Group) -> bool:
        nodes = producer.nodes + group.nodes
        if group.shape is None or producer.shape != group.shape or len(nodes) > _MOST_NODES:
            return False
        if any(isinstance(node.primitive, Scatter) for node in nodes):
            return False
        made = {write.source for node in producer.nodes for write in node.writes}
        for node, position, access in group.reads():
            if access.source in made:
                writer = self._sole_writer(access)
                if writer is None or writer in producer.per_row or position >= len(elementwise_reads(node)):
                    return False
                if not (_runs_over_all(node, group) and access.same_places(writer.writes[0])):
                    return False
        products = producer.products() + group.products()
        if not products:
            return len({producer.reduced, group.reduced} - {()}) < 2
        results = {node.writes[0].dtype for node in nodes if isinstance(node.primitive, Product)}
        if producer.reduced or group.reduced or len(products) > _MOST_PRODUCTS or len({*products, *results}) > 2:
            return False
        if any(isinstance(node.primitive, Gather) for node in nodes):
            return False
        layouts = [access.strides for node in nodes for access in (*elementwise_reads(node), *node.writes)]
        return all(len(mergeable_runs(group.shape, layouts, run)) <= 1 for run in products[0].runs)

    def _in_order(self, groups: list[Group]) -> list[Group]:
        """The program's own order, as far as merging has left one. A product stays where it was written."""

        def place(group: Group) -> int:
            anchor = next((n for n in group.nodes if isinstance(n.primitive, Product)), group.nodes[-1])
            return self._position[anchor]

        ordered: dict[Group, None] = {}
        pending = [(group, False) for group in sorted(groups, key=place, reverse=True)]
        while pending:
            group, ready = pending.pop()
            if ready:
                ordered[group] = None
            elif group not in ordered:
                pending.append((group, True))
                pending += [(producer, False) for producer in sorted(self._producers(group), key=place, reverse=True)]
        return list(ordered)


def _needed(region: Region) -> list[Node]:
    """Empty results cut some nodes off from the outputs."""
    wanted: set[object] = set(region.outputs)
    kept = []
    for node in reversed(region.nodes):
        if any(write.source in wanted for write in node.writes):
            wanted.update(read.source for read in node.reads)
            kept.append(node)
    return kept[::-1]


def _new_group(node: Node) -> Group:
    match node.primitive:
        case Reduce(_, axes):
            return Group([node], node.reads[0].shape, axes, {node})
        case Scatter(axis, adds):
            # Additions to one element must not race, so each thread takes all the indices for its own columns.
            shape = node.reads[0].shape
            return Group([node], shape, tuple(index_axes(axis, len(node.writes[0].shape), len(shape))) if adds else ())
        case Pointwise() | Gather() | Product():
            return Group([node], node.writes[0].shape)
    return Group([node], None)


def _runs_over_all(node: Node, group: Group) -> bool:
    return node not in group.per_row or isinstance(node.primitive, Reduce)


def _spread(per_row: Access, rows: Rows) -> Access:
    return per_row.broadcast(rows[0], other_axes(len(rows[0]), rows[1]))
