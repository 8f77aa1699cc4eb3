"""A scan's small products become one large one outside it, where no step depends on the one before.

    for x in xs:                          ps = xs @ u
        h = tanh(x @ u + h @ w)           for p in ps:
        total += h.T @ g                      h = tanh(p + h @ w)
                                          total += contract(all h, all g)

The second form is that of every weight's gradient. Both keep a value for each step, so they stop at a limit of memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from einloom._compiler.loops.parts import OpenScan, rewrite_scans
from einloom._ir.builder import emit_one, origin
from einloom._ir.extents import largest_size, upper_bound
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.contraction import Contract, contract
from einloom._ops.shapes import Permute, Reshape
from einloom._passes.batch import vectorize
from einloom._storage.dtypes import FLOAT32, FLOAT64

_MOST_BYTES = 128 << 20  # that one loop keeps for this
_ENOUGH_ROWS = 192  # a product of this many rows, or this deep, is as quick as it will get
_STEP = "step"


def batch_products(graph: Graph) -> Graph:
    return rewrite_scans(graph, lambda scan: _Batcher(scan).emit())


@dataclass
class _SummedProduct:
    """A product that each step adds to a carry, through some views."""

    carry: int
    product: Operation
    views: list[Operation] = field(default_factory=list)


class _Batcher:
    def __init__(self, scan: OpenScan) -> None:
        self._scan, self._room = scan, _MOST_BYTES
        self._invariant = scan.computed_from(scan.wholes, lambda _: True)
        self._producers = {result: operation for operation in scan.operations for result in operation.results}
        self._uses = Counter([*(x for operation in scan.operations for x in operation.operands), *scan.outputs])

    def emit(self) -> Sequence[Value]:
        scan, count = self._scan, len(self._scan.outputs)
        terms = [term for number, carry in enumerate(scan.carries) for term in self._take_terms(number, carry)]
        scan.outputs += [factor for term in terms for factor in term.product.operands]
        self._multiply_rows_first()
        results = scan.emit()
        for term, a, b in zip(terms, results[count::2], results[count + 1 :: 2]):
            results[term.carry] = ew.add(results[term.carry], _over_all_steps(term, a, b))
        return results[:count]

    def _bytes_of_all(self, values: Iterable[Value]) -> int:
        return upper_bound(self._scan.length) * sum(largest_size(x.shape) * x.dtype.itemsize for x in values)

    def _reserve(self, values: Iterable[Value]) -> bool:
        needed = self._bytes_of_all(x for x in values if x not in self._scan.rows)
        fits = needed <= self._room
        self._room -= needed if fits else 0
        return fits

    def _varies(self, value: Value) -> bool:
        return value.scope is not None and value not in self._invariant

    def _multiply_rows_first(self) -> None:
        """Those products of a row with a weight that no carry affects."""
        scan = self._scan

        def is_small(operation: Operation) -> bool:
            return self._bytes_of_all(filter(self._varies, operation.results)) <= _MOST_BYTES

        inputs = scan.wholes | scan.rows
        early, chosen = scan.computed_from(inputs, is_small), list[Value]()
        for operation in scan.operations:
            if isinstance(operation.primitive, Contract) and operation.results[0] in early:
                varying = list(map(self._varies, operation.operands))
                _, rows, columns, _ = operation.primitive.groups()
                has_few_rows = _size(operation, rows if varying[0] else columns) < _ENOUGH_ROWS
                if sum(varying) == 1 and has_few_rows and self._reserve(operation.results):
                    chosen += operation.results
        mapped = [value in scan.rows for value in inputs]
        stacks, _ = vectorize(scan.graph_of(inputs, chosen), list(inputs.values()), mapped, scan.length)
        scan.rows |= zip(chosen, stacks)
        scan.remove_producers(chosen)

    def _take_terms(self, number: int, carry: Value) -> list[_SummedProduct]:
        """If nothing but the end of the loop reads a running sum, remove the products from it."""
        scan = self._scan
        additions = self._additions(scan.outputs[number])
        leaves = [x for addition in additions for x in addition.operands if self._producers.get(x) not in additions]
        if carry.dtype not in (FLOAT32, FLOAT64) or carry not in leaves or self._uses[carry] != 1:
            return []
        terms = {leaf: term for leaf in leaves if (term := self._as_term(number, leaf))}
        without: dict[Value, Value | None] = dict.fromkeys(terms)  # what is left of each partial sum
        for addition in additions:
            left = [kept for x in addition.operands if (kept := without.get(x, x)) is not None]
            if len(left) == 2:
                shorter = Operation(ew.add, left, addition.results, addition.location)
                scan.operations[scan.operations.index(addition)] = shorter
            else:
                without[addition.results[0]] = left[0] if left else None
        scan.outputs[number] = without.get(scan.outputs[number]) or scan.outputs[number]
        return list(terms.values())

    def _private_producer(self, value: Value) -> Operation | None:
        return self._producers.get(value) if self._uses[value] == 1 else None

    def _additions(self, total: Value) -> list[Operation]:
        """Those that only serve to make `total`, each after its operands."""
        found, pending = [], [total]
        while pending:
            operation = self._private_producer(pending.pop())
            if operation is not None and operation.primitive is ew.add:
                found.append(operation)
                pending += operation.operands
        return found[::-1]

    def _as_term(self, carry: int, value: Value) -> _SummedProduct | None:
        views: list[Operation] = []
        while (operation := self._private_producer(value)) and isinstance(operation.primitive, Permute | Reshape):
            views.insert(0, operation)
            value = operation.operands[0]
        if operation is None or not isinstance(operation.primitive, Contract):
            return None
        is_shallow = _size(operation, operation.primitive.groups()[3]) < _ENOUGH_ROWS
        if not is_shallow or operation.primitive.precision == "int8" or not all(map(self._varies, operation.operands)):
            return None
        return _SummedProduct(carry, operation, views) if self._reserve(operation.operands) else None


def _size(product: Operation, letters: str) -> int:
    assert isinstance(product.primitive, Contract)
    a, b = product.operands
    extents = dict(zip(product.primitive.left + product.primitive.right, a.shape + b.shape))
    return largest_size(tuple(extents[letter] for letter in letters))


def _over_all_steps(term: _SummedProduct, a: Value, b: Value) -> Value:
    one = term.product.primitive
    assert isinstance(one, Contract)
    with origin(term.product):
        total = contract(a, [_STEP, *one.left], b, [_STEP, *one.right], one.result, one.dtype, one.precision)
    for view in term.views:
        total = emit_one(view.primitive, total)
    return total
