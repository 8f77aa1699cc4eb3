"""Group nodes into kernels. For `tanh(p @ w + b)`, where `p` is a softmax of `x`:

    node               backwards, from the bottom up                     forwards
    e = exp(x)         both of its readers are in A, so it joins
    s = sum(e, 1)      joins A, which becomes a loop over rows
    p = divide(e, s)   a product needs it in memory: a new group, A
    y = product(p, w)  a product never moves: a new group, B             B cannot absorb A, for the same reason
    z = add(y, b)      its one reader is in C, so it joins
    h = tanh(z)        the result: a new group, C                        C absorbs B, and becomes its epilogue

That leaves two kernels, and only `p` and `h` are ever stored.

Going backwards, a node moves into the group that holds all of its readers. That makes one loop of an elementwise
chain, and one pass over each row of a softmax or a norm. Going forwards, a group merges with producers that nothing
else has needed yet, which gives matmul epilogues and kernels with several results. An epilogue is also worth making
the producer's other readers wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from einloom._compiler.lowering.access import Access, Buffer, mergeable_runs
from einloom._compiler.lowering.early_reads import read_before_updates
from einloom._compiler.lowering.late_reads import repeat_for_late_reads
from einloom._compiler.lowering.long_reductions import LONG_REDUCTION
from einloom._compiler.lowering.nodes import Node, Product, Region, Repeat
from einloom._compiler.lowering.sinking import elementwise_reads, is_elementwise_read, sink_views
from einloom._ir.extents import Shape, largest_size, upper_bound
from einloom._ir.primitive import Primitive
from einloom._ops.elementwise import Pointwise, add
from einloom._ops.indexing import Gather, Scatter, index_axes
from einloom._ops.reducing import Reduce
from einloom._ops.rules import other_axes

_MOST_NODES = 64  # keeps LLVM's time linear in the size of the program
_MOST_PRODUCTS = 3  # in a kernel, and as many again that are shallow
_SHALLOW, _DEEP = 64, 4096  # depths, as of an adapter's second product and of a piece of a vocabulary
_MOST_SEPARATE_REDUCTIONS = 2  # more would only keep their operands alive for longer


class _Rows(NamedTuple):
    shape: Shape
    reduced: tuple[int, ...]


class _Use(Enum):
    """How a reader takes a result that could be computed inside the reader's group."""

    FULL = auto()  # element by element, over all of the group's shape
    ROW = auto()  # element by element, once for each row
    SPREAD = auto()  # one value for each row, repeated along it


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

    def has(self, kind: type[Primitive]) -> bool:
        return any(isinstance(node.primitive, kind) for node in self.nodes)

    def reads(self) -> Iterator[tuple[Node, int, Access]]:
        for node in self.nodes:
            for position, access in enumerate(node.reads):
                yield node, position, access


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
        nodes = repeat_for_late_reads(_needed(region.nodes, region.outputs), region.outputs)
        nodes = sink_views(_needed(nodes, region.outputs), region.outputs)
        self._nodes = read_before_updates(nodes, region.outputs)
        self._position = {node: i for i, node in enumerate(self._nodes)}
        self._writers: dict[object, list[Node]] = defaultdict(list)
        self._readers: dict[object, list[tuple[Node, int]]] = defaultdict(list)
        self._group: dict[Node, Group] = {}
        self._rows: dict[Node, _Rows] = {}  # for a reduction, and what is computed from its result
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
            written = {write.buffer for node in group.nodes for write in node.writes}
            group.stored = {buffer for buffer in written if self._escapes(buffer, group)}
        return self._in_order(groups)

    def _sole_writer(self, access: Access) -> Node | None:
        writers = self._writers.get(access.source, ())
        return writers[0] if len(writers) == 1 and writers[0].writes[0].is_whole() else None

    def _escapes(self, buffer: Buffer, group: Group) -> bool:
        shared = buffer in self._outputs or len(self._writers[buffer]) > 1 or group.shape is None
        return shared or any(self._group[reader] is not group for reader, _ in self._readers[buffer])

    def _note_rows(self, node: Node) -> None:
        if isinstance(node.primitive, Reduce):
            self._rows[node] = _Rows(node.reads[0].shape, node.primitive.axes)
        elif isinstance(node.primitive, Pointwise):
            for access in elementwise_reads(node):
                writer = self._sole_writer(access)
                if writer is not None and writer in self._rows and access.same_places(writer.writes[0]):
                    self._rows[node] = self._rows[writer]

    def _join_readers(self, node: Node) -> bool:
        """Put the node in its readers' group if it fits there, and else in a new one."""
        group = self._only_reading_group(node)
        if group is not None and self._make_room(node, group):
            group.nodes.append(node)
            self._group[node] = group
            return True
        self._group[node] = _new_group(node)
        return False

    def _only_reading_group(self, node: Node) -> Group | None:
        """The one loop that needs the node's result, if the node is of a kind that a loop can compute."""
        written = node.writes[0]
        if not isinstance(node.primitive, Pointwise | Gather | Reduce):
            return None
        if self._sole_writer(written) is not node or written.source in self._outputs:
            return None
        groups = {self._group[reader] for reader, _ in self._readers[written.source]}
        if len(groups) != 1:
            return None
        (group,) = groups
        return group if group.shape is not None and len(group.nodes) < _MOST_NODES else None

    def _uses(self, node: Node, group: Group) -> set[_Use] | None:
        """None if some reader needs the result in memory."""
        written, rows = node.writes[0], self._rows.get(node)
        uses = set()
        for reader, position in self._readers[written.source]:
            access, over_all = reader.reads[position], _runs_over_all(reader, group)
            if not is_elementwise_read(reader, position):
                return None
            if access.same_places(written):
                uses.add(_Use.FULL if over_all else _Use.ROW)
            elif rows is not None and over_all and access.same_places(_spread(written, rows)):
                uses.add(_Use.SPREAD)
            else:
                return None
        return uses

    def _make_room(self, node: Node, group: Group) -> bool:
        """Whether the group's loop can compute the node. If so, the loop is reshaped as the node needs."""
        uses, reduces = self._uses(node, group), isinstance(node.primitive, Reduce)
        if uses is None:
            return False
        if uses == {_Use.FULL} and not reduces:
            # As an epilogue, a sum of products is stored once, where a row's loop would load every term.
            return not (group.reduced and self._sums_products(node)) and not self._is_one_term_too_many(node, group)
        if group.has(Scatter):
            return False
        if uses == {_Use.FULL}:
            fits = _become_end_of_rows(group, self._rows[node])
        elif _Use.FULL in uses:
            fits = False
        elif reduces or _Use.SPREAD in uses:
            fits = _share_rows(group, node, self._rows[node], uses)
        else:
            fits = True
        if fits:
            group.per_row.add(node)
        return fits

    def _sums_products(self, node: Node) -> bool:
        if node.primitive is not add:
            return False
        writers = [self._sole_writer(access) for access in node.reads]
        return all(writer and (writer.primitive is add or isinstance(writer.primitive, Product)) for writer in writers)

    def _is_one_term_too_many(self, node: Node, group: Group) -> bool:
        """A long sum of products is taken a few at a time, or all of them would wait in memory for its end."""
        if node.primitive is not add or not self._products_read([node]):
            return False
        return not _are_few(self._products_read([node, *group.nodes]))

    def _products_read(self, nodes: Sequence[Node]) -> set[Node]:
        writers = (self._sole_writer(access) for node in nodes for access in node.reads)
        return {writer for writer in writers if writer and isinstance(writer.primitive, Product)}

    def _absorb_producers(self, group: Group) -> None:
        producers = self._producers(group)
        for producer in sorted(producers, key=lambda g: -len(g.products())):
            if self._can_merge(producer, group) and (producer.open or self._can_reopen(producer, group)):
                group.open &= producer.open
                group.nodes += producer.nodes
                group.reduced = group.reduced or producer.reduced
                group.per_row |= producer.per_row
                self._group.update(dict.fromkeys(producer.nodes, group))
            else:
                producer.open = False

    def _can_reopen(self, producer: Group, group: Group) -> bool:
        """Whether a nearby producer with other readers can share a product's kernel: the group needs none of those."""
        if producer.has(Product) == group.has(Product):
            return False
        end = self._end_of(group)
        if end - self._end_of(producer) > _MOST_NODES:
            return False
        reached, pending = {producer}, [reader for reader in self._reading_groups(producer) if reader is not group]
        while pending:
            reader = pending.pop()
            if reader is group:
                return False
            if reader not in reached and self._end_of(reader) < end:
                reached.add(reader)
                pending += self._reading_groups(reader)
        return True

    def _end_of(self, group: Group) -> int:
        return max(map(self._position.__getitem__, group.nodes))

    def _reading_groups(self, group: Group) -> list[Group]:
        written = (write.source for node in group.nodes for write in node.writes)
        readers = dict.fromkeys(self._group[reader] for source in written for reader, _ in self._readers[source])
        return [reader for reader in readers if reader is not group]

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
        if producer.has(Scatter) or group.has(Scatter) or not self._reads_in_step(group, producer):
            return False
        theirs, own = self._products_read(producer.nodes), self._products_read(group.nodes)
        if not (theirs <= own or own <= theirs or _are_few(theirs | own)):
            return False
        if producer.has(Product) or group.has(Product):
            return not (producer.reduced or group.reduced) and _fit_one_product_kernel(nodes, group.shape)
        return not producer.reduced or not group.reduced or producer.reduced == group.reduced

    def _reads_in_step(self, group: Group, producer: Group) -> bool:
        """Whether the group takes each of the producer's results at the position or row where it is computed."""
        made = {write.source for node in producer.nodes for write in node.writes}
        for node, position, access in group.reads():
            if access.source in made:
                writer = self._sole_writer(access)
                if writer is None or not is_elementwise_read(node, position):
                    return False
                written = writer.writes[0]
                if writer not in producer.per_row:
                    in_step = _runs_over_all(node, group) and access.same_places(written)
                elif (rows := _short_rows(producer)) is not None:
                    in_step = access.same_places(_spread(written, rows) if _runs_over_all(node, group) else written)
                else:
                    in_step = False
                if not in_step:
                    return False
        return True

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


def _short_rows(group: Group) -> _Rows | None:
    """Its rows, if a second pass would find each in the cache."""
    assert group.shape is not None
    first = len(group.shape) - len(group.reduced)
    are_last = group.reduced == tuple(range(first, len(group.shape)))
    return (
        _Rows(group.shape, group.reduced) if are_last and largest_size(group.shape[first:]) < LONG_REDUCTION else None
    )


def _become_end_of_rows(group: Group, rows: _Rows) -> bool:
    """What looked like the whole loop turns out to be the finishing touch to each row of a reduction."""
    if group.reduced:
        return False
    group.per_row.update(group.nodes)
    group.shape, group.reduced = rows
    return True


def _share_rows(group: Group, node: Node, rows: _Rows, uses: set[_Use]) -> bool:
    """Let a node that is computed from these rows into a group over the same ones."""
    if rows.shape != group.shape or (group.reduced and group.reduced != rows.reduced):
        return False
    if _Use.SPREAD in uses:
        # One thread would make every pass over a single long row.
        if largest_size(node.writes[0].shape) == 1 and largest_size(rows.shape) >= LONG_REDUCTION:
            return False
    elif sum(isinstance(other.primitive, Reduce) for other in group.nodes) >= _MOST_SEPARATE_REDUCTIONS:
        return False
    group.reduced = rows.reduced
    return True


def _are_few(products: Collection[Node]) -> bool:
    """Enough for one kernel. Deep ones would crowd each other out of the cache, unless they share their rows."""
    depths = [upper_bound(node.reads[1].shape[-2]) for node in products]
    are_all_deep = max(depths, default=0) >= _DEEP and 2 * min(depths) > max(depths)
    if are_all_deep and len({node.reads[0] for node in products}) > 1:
        return False
    shallow = sum(depth <= _SHALLOW for depth in depths)
    return max(shallow, len(depths) - shallow) <= _MOST_PRODUCTS


def _fit_one_product_kernel(nodes: Sequence[Node], shape: Shape) -> bool:
    """The products must be few and alike, and the epilogue must walk each of their loops with one stride."""
    products = [node.primitive for node in nodes if isinstance(node.primitive, Product)]
    dtypes = {node.writes[0].dtype for node in nodes if isinstance(node.primitive, Product)}
    are_few = _are_few([node for node in nodes if isinstance(node.primitive, Product)])
    if not are_few or len(set(products)) > 1 or len(dtypes) > 1:
        return False
    if any(isinstance(node.primitive, Gather) for node in nodes):
        return False
    all_strides = [access.strides for node in nodes for access in (*elementwise_reads(node), *node.writes)]
    return all(len(mergeable_runs(shape, all_strides, run)) <= 1 for run in products[0].runs)


def _needed(nodes: Sequence[Node], outputs: Sequence[Buffer]) -> list[Node]:
    """Empty results cut some nodes off from the outputs, and so does repeating them for all their readers."""
    wanted: set[object] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if any(write.source in wanted for write in node.writes):
            wanted.update(read.source for read in node.reads)
            kept.append(node)
    return kept[::-1]


def _new_group(node: Node) -> Group:
    match node.primitive:
        case Reduce(_, axes):
            return Group([node], node.reads[0].shape, axes, {node})
        case Scatter(axis) as scatter:
            # Updates of one element must not race, so each thread takes all the indices for its own columns.
            updates, table = node.reads[0], node.writes[0]
            in_order = index_axes(axis, len(table.shape), len(updates.shape)) if scatter.in_order else ()
            return Group([node], updates.shape, tuple(in_order))
        case Pointwise() | Gather() | Product():
            return Group([node], node.writes[0].shape)
    return Group([node], None)


def _runs_over_all(node: Node, group: Group) -> bool:
    """Whether it reads its operands at every element of the group's shape, and not once for each row."""
    return node not in group.per_row or isinstance(node.primitive, Reduce)


def _spread(per_row: Access, rows: _Rows) -> Access:
    return per_row.broadcast(rows.shape, other_axes(len(rows.shape), rows.reduced))
