"""Following each NaN back to the operation that made it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from einloom._control.collectives import Collective, has_own_collectives
from einloom._control.recompute import Call
from einloom._control.scan import Scan
from einloom._errors import caller_location, located
from einloom._ir.builder import context, current_location, origin, replay, run_at_once
from einloom._ir.extents import Binding
from einloom._ir.graph import Graph
from einloom._ir.primitive import Interpreted, Primitive
from einloom._ir.types import bind_type
from einloom._ir.value import Value, constant
from einloom._ops import elementwise as ew
from einloom._passes.effects import silenced
from einloom._storage.dtypes import FLOATS, Array
from einloom._storage.storage import Source, Storage

_BEFORE_ALL = -1


class NanCause(NamedTuple):
    time: int  # the earliest sorts first
    message: str


def _nans(value: Value) -> Array:
    return np.isnan(value.stored().peek())


def has_nan(value: Value) -> bool:
    return value.dtype in FLOATS and bool(_nans(value).any())


@contextmanager
def _unwatched() -> Iterator[None]:
    watch, context.watch = context.watch, None
    try:
        yield
    finally:
        context.watch = watch


class NanCauses:
    """Runs operations, and notes for each result with a NaN where that came from."""

    def __init__(self) -> None:
        self._causes: dict[int, NanCause] = {}  # by the id of the storage, so as not to keep it alive
        self._clock = count()

    def __bool__(self) -> bool:
        return bool(self._causes)

    def of(self, value: Value) -> NanCause | None:
        cause = self._causes.get(id(value.storage))
        return cause if cause and has_nan(value) else None

    def forget(self) -> None:
        self._causes.clear()

    def _note(self, value: Value, cause: NanCause | None) -> Value:
        if cause is None:
            self._causes.pop(id(value.storage), None)
        else:
            self._causes[id(value.storage)] = cause
        return value

    def run(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        if isinstance(primitive, Call | Interpreted):
            return run_at_once(primitive, operands)  # the operations of its body come back here
        with _unwatched():  # what a composite makes and masks inside is its own affair
            results = run_at_once(primitive, operands)
        spoiled = list(map(has_nan, results))
        inside = {}
        if isinstance(primitive, Scan) and any(spoiled) and not has_own_collectives(primitive.body):
            inside = self._inside_scan(primitive, operands)
        causes = [
            (inside.get(i) or self._blame(primitive, operands, result)) if spoiled[i] else None
            for i, result in enumerate(results)
        ]
        return list(map(self._note, results, causes))

    def _blame(self, primitive: Primitive, operands: Sequence[Value], result: Value) -> NanCause:
        name, time, sources = primitive.name, next(self._clock), _passed_on(primitive, operands, result)
        if known := list(filter(None, map(self.of, sources))):
            return min(known)
        if sources:
            message = f"{name} gave NaN, but there was already one in its argument {sources[0].type}"
        elif isinstance(primitive, Collective):
            message = "a collective gave NaN, which came from another rank or from infinities of both signs"
        else:
            message = f"{name} made a NaN from {_shown(primitive, operands, result)}"
        return NanCause(time, located(message, current_location()))

    def _inside_scan(self, scan: Scan, operands: Sequence[Value]) -> dict[int, NanCause | None]:
        """For each result, by running the loop again one operation at a time."""
        length: Any = scan.length
        body, first_sliced = silenced(scan.body), scan.carries + scan.wholes
        carries, wholes = list(operands[: scan.carries]), operands[scan.carries : first_sliced]
        sliced = [(x.stored().peek(), self.of(x)) for x in operands[first_sliced:]]
        found: dict[int, NanCause | None] = {}
        for i in reversed(range(length)) if scan.reverse else range(length):
            rows = [self._note(constant(array[i, ...]), cause) for array, cause in sliced]
            outputs = replay(body, [*carries, *wholes, *rows])
            carries = outputs[: scan.carries]
            for position, row in enumerate(outputs[scan.carries :], scan.carries):
                found[position] = found.get(position) or self.of(row)
        return found | dict(enumerate(map(self.of, carries)))

    def explain(self, graph: Graph, binding: Binding, arguments: Sequence[Source], results: Sequence[Value]) -> None:
        """If compiled code gave a NaN, the interpreter runs its graph again, without the prints."""
        spoiled = {i: result for i, result in enumerate(results) if has_nan(result)}
        for result in results:
            self._note(result, None)
        if not spoiled:
            return
        if has_own_collectives(graph):
            message = (
                "a compiled function gave NaN, and one rank cannot run its collectives again to find the cause; "
                "call it without jit"
            )
            for result in spoiled.values():
                self._note(result, NanCause(next(self._clock), located(message, caller_location())))
            return
        inputs = [self._argument(*given, binding) for given in zip(count(), graph.inputs, arguments)]
        with origin(None):
            again = replay(silenced(graph).pruned(graph.outputs[i] for i in spoiled), inputs, binding)
        causes = [self.of(value) or self._unexplained(value) for value in again]
        for result, cause in zip(spoiled.values(), causes):
            self._note(result, cause)

    def _argument(self, position: int, like: Value, source: Source, binding: Binding) -> Value:
        given = Value(bind_type(like.type, binding), None, source if isinstance(source, Storage) else Storage(source))
        value = given if given.stored().on_host else constant(given.stored().peek(), given.names)
        if not has_nan(value):
            return self._note(value, None)
        message = (
            f"a compiled function gave NaN, but there was already one in its argument {value.type} "
            f"(tensor {position} of those that it was given, counting from 0)"
        )
        return self._note(value, self.of(given) or NanCause(_BEFORE_ALL, located(message, caller_location())))

    def _unexplained(self, again: Value) -> NanCause:
        if has_nan(again):
            message = f"a compiled function gave NaN, but there was already one in its constant {again.type}"
        else:
            message = (
                f"a compiled function gave NaN in {again.type}, but gives none when it runs one operation at a time; "
                "the two round differently, so look for a value at the edge of a function's domain or range"
            )
        return NanCause(next(self._clock), located(message, caller_location()))


def _passed_on(primitive: Primitive, operands: Sequence[Value], result: Value) -> list[Value]:
    """The operands with a NaN that may be one of the result's."""
    suspects = [operand for operand in operands if has_nan(operand)]
    if isinstance(primitive, ew.Select):
        chosen = operands[0].stored().peek()
        return [x for x, where in zip(operands[1:], (chosen, ~chosen)) if (_nans(x) & where).any()]
    if isinstance(primitive, ew.Pointwise):
        return [x for x in suspects if (_nans(x) & _nans(result)).any()]
    return suspects


def _shown(primitive: Primitive, operands: Sequence[Value], result: Value) -> str:
    """The numbers behind the first NaN, where each element has its own."""
    if not isinstance(primitive, ew.Pointwise):
        return " and ".join(str(operand.type) for operand in operands) or "nothing"
    place = tuple(map(int, np.argwhere(_nans(result))[0]))
    numbers = " and ".join(str(operand.stored().peek()[place]) for operand in operands)
    return f"{numbers}, at {list(place)} of {result.type}" if place else numbers
