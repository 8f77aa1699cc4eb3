"""Primitives whose rules come from users. The rules here take and return IR values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from einloom._control.recompute import Call
from einloom._control.scan import Scan
from einloom._errors import DifferentiationError, DTypeError, ShapeError, located
from einloom._ir.builder import build, current_location, emit
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite, Operands, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.rules import known
from einloom._ops.shapes import map_all, or_zeros
from einloom._passes.batch import map_rows, one_row
from einloom._records import record
from einloom._storage import dtypes
from einloom._storage.dtypes import FLOATS, Array

Rule: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]


@record
class _CallWithRule(Call):
    """The first `arguments` operands are the function's own; the rest are traced values that it closes over."""

    function: str
    arguments: int = field(repr=False)

    def _own_tangents(self, operands: Sequence[Value], tangents: Tangents) -> list[Value]:
        if any(tangent is not None for tangent in tangents[self.arguments :]):
            message = (
                f"{self.function} has a custom derivative but closes over a differentiated value; make it an argument"
            )
            raise DifferentiationError(located(message, current_location()))
        return [or_zeros(tangent, x.type) for tangent, x in zip(tangents[: self.arguments], operands)]

    def _batched(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent, **rules: Any
    ) -> Sequence[Value]:
        operands = map_all(operands, mapped, size)
        return emit(
            replace(self, body=self._vectorized_body(operands, [True] * len(operands), size), **rules), *operands
        )


def _of_floats(tangents: Sequence[Value]) -> Tangents:
    return [tangent if tangent.dtype in FLOATS else None for tangent in tangents]


@record
class CustomJvp(_CallWithRule):
    name = "custom_jvp"
    rule: Rule = field(repr=False)  # (*operands, *tangents of the arguments) -> (*results, *their tangents)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        both = self.rule([*operands, *self._own_tangents(operands, tangents)])
        return both[: len(both) // 2], _of_floats(both[len(both) // 2 :])

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return self._batched(
            operands, mapped, size, rule=lambda values: map_rows(self.rule, values, values[0].shape[0])
        )


# operands -> (*results, *residuals), and the backward rule (*residuals, *cotangents) -> the arguments' cotangents
ForwardRule: TypeAlias = Callable[[Sequence[Value]], tuple[Sequence[Value], Rule]]


@record
class CustomVjp(_CallWithRule):
    name = "custom_vjp"
    forward: ForwardRule = field(repr=False)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        own = self._own_tangents(operands, tangents)
        both, backward = self.forward(operands)
        results, residuals = both[: len(self.body.outputs)], both[len(self.body.outputs) :]
        linear = _OnlyBackward(self.function, len(residuals), tuple(types_of(results)), backward)
        return results, _of_floats(emit(linear, *residuals, *own))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        def forward(values: Sequence[Value]) -> tuple[Sequence[Value], Rule]:
            rules: list[Rule] = []

            def row(arguments: Sequence[Value]) -> Sequence[Value]:
                both, backward = self.forward(arguments)
                rules.append(backward)
                return both

            both = map_rows(row, values, values[0].shape[0])
            return both, lambda given: map_rows(rules[0], given, given[0].shape[0])

        return self._batched(operands, mapped, size, forward=forward)


@record
class _OnlyBackward(Composite):
    """The linear map that a custom_vjp stands for, of which only the transpose is known."""

    name = "custom_vjp_tangent"
    function: str
    residuals: int
    types: tuple[TensorType, ...] = field(repr=False)
    backward: Rule = field(repr=False)

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.types

    def decompose(self, *operands: Value) -> Sequence[Value]:
        message = f"{self.function} is a custom_vjp, which has no forward mode; use el.grad, or define a custom_jvp"
        raise DifferentiationError(located(message, current_location()))

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        residuals = [known(operand) for operand in operands[: self.residuals]]
        return [*[None] * self.residuals, *self.backward([*residuals, *map(or_zeros, cotangents, self.types)])]


class Contracts(Protocol):
    """What a user has declared about a custom operation. Rules may be added after it was traced."""

    def evaluate(self, *arrays: Array) -> Any: ...
    def jvp(
        self, operands: Sequence[Value], tangents: Tangents, results: Sequence[TensorType]
    ) -> tuple[Sequence[Value], Tangents]: ...
    def transpose(self, cotangents: Sequence[Value], operands: Operands) -> Tangents: ...


@record
class CustomOp(Primitive):
    foldable = False
    name: str = field(repr=False)
    version: int
    types: tuple[TensorType, ...] = field(repr=False)
    contracts: Contracts = field(repr=False)

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.types

    def reference(self, *arrays: Array) -> list[Array]:
        views = [array.view() for array in arrays]
        for view in views:
            view.flags.writeable = False
        returned = self.contracts.evaluate(*views)
        several = isinstance(returned, tuple) or (isinstance(returned, list) and len(self.types) > 1)
        results = [np.array(result) for result in (returned if several else [returned])]
        found = [TensorType(result.dtype, result.shape) for result in results]
        message = f"the implementation of {self.name} returned {found}, but its result= promises {list(self.types)}"
        if [type_.shape for type_ in found] != [type_.shape for type_ in self.types]:
            raise ShapeError(message)
        if not all(dtypes.converts_within_kind(a.dtype, b.dtype) for a, b in zip(found, self.types)):
            raise DTypeError(message)
        return [dtypes.convert(result, type_.dtype) for result, type_ in zip(results, self.types)]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        if not any(type_.dtype in FLOATS for type_ in self.types):
            return emit(self, *operands), [None] * len(self.types)
        return self.contracts.jvp(operands, tangents, self.types)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return self.contracts.transpose(list(map(or_zeros, cotangents, self.types)), operands)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        """Nothing is known about the implementation, so it is called once for each row."""
        operands = map_all(operands, mapped, size)
        body = build(lambda *rows: emit(self, *rows), [one_row(operand.type) for operand in operands])
        return emit(Scan(body, size, 0, 0), *operands)
