"""Refusing a decoder that mixes tokens by itself.

In a step of the engine, "seq" has a few tokens each of many sequences. A sum or a slice along it would give other
answers there than over whole texts, and no error. So the family is traced with "seq" as its only dynamic extent, and
every operation must treat each token by itself.
"""

from __future__ import annotations

from collections.abc import Iterable

from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._errors import ShapeError, located
from einloom._ir.builder import decomposition
from einloom._ir.graph import Operation, bodies_of
from einloom._ir.primitive import Composite
from einloom._ir.value import types_of
from einloom._ops.shapes import ExtentValue, Iota


def require_tokens_apart(operations: Iterable[Operation]) -> None:
    for operation in operations:
        if _mixes_tokens(operation):
            message = (
                f'{operation.primitive.name} works along "seq", which in the engine has the tokens of many sequences; '
                "a decoder mixes and counts tokens only by p.attend, p.short_conv, p.gated_delta_rule and p.positions"
            )
            raise ShapeError(located(message, operation.location))


def _mixes_tokens(operation: Operation) -> bool:
    primitive, types = operation.primitive, types_of(operation.operands)
    match primitive:
        case ExtentValue():
            return True
        case Iota(size=extent):
            return not isinstance(extent, int)
        case Scan():
            return not isinstance(primitive.length, int) or any(map(_mixes_tokens, primitive.body.operations))
        case Cond() | While():
            return any(_mixes_tokens(own) for body in bodies_of(primitive).values() for own in body.operations)
    if all(isinstance(extent, int) for type_ in types for extent in type_.shape):
        return False
    if (labels := primitive.labels(*types)) is None:  # of a custom operation, nothing is known
        parts = decomposition(primitive, types).operations if isinstance(primitive, Composite) else ()
        return any(map(_mixes_tokens, parts))
    for type_, own in zip(types, labels.operands):
        of_tokens = [label for label, extent in zip(own, type_.shape) if not isinstance(extent, int)]
        if any(label is None or any(label not in result for result in labels.results) for label in of_tokens):
            return True
    return False
