"""`custom_op`: an operation that NumPy code implements, with contracts for its derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from einloom._control.custom import CustomOp
from einloom._errors import DifferentiationError, located
from einloom._ir.builder import current_location, emit, origin
from einloom._ir.primitive import Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.contraction import Precision
from einloom._storage.dtypes import FLOATS, Array
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.operands import dtype_error
from einloom._tensor.values.precision import PRECISIONS, at_precision, current_precision
from einloom._transforms.tracing import conform, leaf_tensor, require_callable


class _LinearMarker:
    def __repr__(self) -> str:
        return "el.LINEAR"


LINEAR = _LinearMarker()  # what a transpose rule gets for an operand that depends on the tangents


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _one_or_all(values: Sequence[Value]) -> Any:
    return Tensor(values[0]) if len(values) == 1 else tuple(map(Tensor, values))


@dataclass(frozen=True, eq=False)
class _DeclaredContracts:
    _name: str
    _impl: Callable[..., Any]
    rules: dict[str, Callable[..., Any]]
    _precision: Precision  # of the call, at which its rules run later

    def evaluate(self, *arrays: Array) -> Any:
        return self._impl(*arrays)

    def _refuse(self, problem: str) -> DifferentiationError:
        return DifferentiationError(located(f"the custom operation {self._name} {problem}", current_location()))

    def _apply(self, contract: str, *arguments: Any) -> list[Any]:
        if contract not in self.rules:
            raise self._refuse(f"has no {contract} rule; give it one with .def_{contract}, or use el.stop_gradient")
        with origin(None), at_precision(self._precision):
            return _listed(self.rules[contract](*arguments))

    def jvp(
        self, operands: Sequence[Value], tangents: Tangents, results: Sequence[TensorType]
    ) -> tuple[Sequence[Value], Tangents]:
        pair = self._apply("jvp", tuple(map(Tensor, operands)), tuple(t and Tensor(t) for t in tangents))
        if [len(_listed(part)) for part in pair] != [len(results)] * 2:
            raise self._refuse(f"needs a jvp rule that returns (result, tangent) for its {len(results)} results")
        what = f"the jvp rule of {self._name}"
        slopes = [
            None if slope is None or type_.dtype not in FLOATS else conform(f"the tangent from {what}", slope, type_)
            for slope, type_ in zip(_listed(pair[1]), results)
        ]
        return [conform(f"the result of {what}", x, type_) for x, type_ in zip(_listed(pair[0]), results)], slopes

    def transpose(self, cotangents: Sequence[Value], operands: Operands) -> Tangents:
        seen = [LINEAR if isinstance(operand, Linear) else Tensor(operand) for operand in operands]
        returned = self._apply("transpose", _one_or_all(cotangents), *seen)
        if len(returned) != len(operands):
            raise self._refuse(
                f"needs a transpose rule that returns a cotangent or None for each of {len(seen)} operands"
            )
        what = f"a cotangent from the transpose rule of {self._name}"
        return [
            conform(what, cotangent, operand.type) if isinstance(operand, Linear) and cotangent is not None else None
            for cotangent, operand in zip(returned, operands)
        ]


class CustomOperation:
    def __init__(self, name: str, version: int, impl: Callable[..., Any], result: Callable[..., Any]) -> None:
        self.name, self.version = name, version
        self._result = result
        self._rules: dict[str, Callable[..., Any]] = {}
        self._contracts = {p: _DeclaredContracts(name, impl, self._rules, p) for p in PRECISIONS.values()}

    def __repr__(self) -> str:
        return f"custom_op({self.name!r}, version={self.version})"

    def __call__(self, *operands: Any) -> Any:
        values = [leaf_tensor(operand, f"an operand of {self.name}")._value for operand in operands]
        types = _listed(self._result(*types_of(values)))
        if not types or not all(isinstance(type_, TensorType) for type_ in types):
            raise dtype_error(f"result= of {self.name} must return an el.spec, or a tuple of them, not {types}")
        contracts = self._contracts[current_precision()]
        return _one_or_all(emit(CustomOp(self.name, self.version, tuple(types), contracts), *values))

    def def_jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(primals, tangents) -> (result, tangent)`. The tangent of an inactive operand is None."""
        return self._define("jvp", rule)

    def def_transpose(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(cotangent, *operands)` gives a cotangent or None for each operand. Active ones are `el.LINEAR`."""
        return self._define("transpose", rule)

    def _define(self, contract: str, rule: Callable[..., Any]) -> Callable[..., Any]:
        require_callable(f"def_{contract}", rule)
        self._rules[contract] = rule
        return rule


def custom_op(name: str, version: int, impl: Callable[..., Any], result: Callable[..., Any]) -> CustomOperation:
    """`impl` maps read-only arrays to an array (or a tuple of them), and `result` maps their specs to its spec."""
    if not isinstance(name, str) or not name or not isinstance(version, int):
        raise argument_error(f"custom_op needs a name and an integer version, but got {name!r} and {version!r}")
    require_callable("custom_op's impl", impl)
    require_callable("custom_op's result", result)
    return CustomOperation(name, version, impl, result)
