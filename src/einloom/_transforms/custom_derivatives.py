"""`custom_jvp` and `custom_vjp`: ordinary functions with a derivative of the user's choosing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from einloom._control.custom import CustomJvp, CustomVjp, Rule
from einloom._ir.builder import emit, replay, tracing
from einloom._ir.extents import as_symbol
from einloom._ir.graph import Graph
from einloom._ir.primitive import Primitive
from einloom._ir.types import TensorType, bind_type
from einloom._ir.value import Scope, Value, types_of
from einloom._ops.shapes import full, rename
from einloom._storage.dtypes import FLOATS
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.operands import dtype_error
from einloom._tensor.values.precision import at_precision, current_precision
from einloom._transforms.derivatives import refuse
from einloom._transforms.tracing import (
    as_numbers,
    as_tree,
    conform,
    conform_tree,
    flatten_values,
    leaf_tensor,
    positions,
    require_callable,
    trace_tree,
    trace_values,
    with_arguments,
)
from einloom._trees import Structure, flatten, map_trees, spread_prefix, unflatten


class _TracedCall:
    """One traced call. Its rules run later, at its precision, on the values that stand for its operands by then."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], nondiff: Sequence[int]) -> None:
        self.name = getattr(function, "__name__", "the function")
        self._precision = current_precision()
        self.fixed = [args[i] for i in nondiff]
        self._args, self._chosen = args, [i for i in range(len(args)) if i not in nondiff]
        self.values, self.structure = flatten_values(
            tuple(args[i] for i in self._chosen), f"an argument of {self.name}"
        )
        self.traced = trace_tree(lambda *own: function(*self.all_arguments(own)), self.structure, types_of(self.values))
        # Traced values among the other arguments are operands too, even if only a rule uses them.
        passed = [v for x in flatten(self.fixed)[0] if isinstance(x, Tensor) for v in (x._value, x._exact) if v]
        extra = [value for value in dict.fromkeys(passed) if value.scope and value not in self.traced.captures]
        self.closure = [*self.traced.captures, *extra]
        graph = self.traced.graph.pruned()
        self.body = Graph(
            [*graph.inputs, *[Value(value.type, Scope()) for value in extra]], graph.operations, graph.outputs
        )

    def all_arguments(self, own: Iterable[Any]) -> list[Any]:
        return with_arguments(self._args, self._chosen, own)

    def arguments(self, values: Sequence[Value]) -> Any:
        return as_tree(self.structure, values, types_of(self.values))

    def results(self, what: str, tree: Any, values: Sequence[Value]) -> list[Value]:
        """`tree` as the function's results, when its arguments are `values`."""
        return conform_tree(what, tree, self.traced.structure, self._bound(self.traced.output_types, values))

    def _bound(self, types: Sequence[TensorType], values: Sequence[Value]) -> list[TensorType]:
        pairs = [pair for old, new in zip(self.values, values) for pair in zip(map(as_symbol, old.shape), new.shape)]
        return [bind_type(type_, {symbol: extent for symbol, extent in pairs if symbol}) for type_ in types]

    def run(self, rule: Rule, values: Sequence[Value], closure: Sequence[Value]) -> list[Value]:
        """Emit a user's rule, with `closure` in place of the values that the function closed over."""
        with at_precision(self._precision):
            traced = trace_values(lambda inputs: list(map(Tensor, rule(inputs))), types_of(values))
        current = dict(zip(self.closure, closure))
        return replay(traced.graph, [*values, *[current.get(value, value) for value in traced.captures]])


def _pair(what: str, returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise refuse(f"{what} must return a pair, but returned {flatten(returned)[1]}")
    return returned[0], returned[1]


class _Customised:
    def __init__(self, f: Callable[..., Any], nondiff_argnums: int | Iterable[int] = ()) -> None:
        require_callable(type(self).__name__, f)
        functools.update_wrapper(self, f, updated=())
        self._function, self._nondiff = f, as_numbers("nondiff_argnums", nondiff_argnums)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tracing():
            return map_trees(lambda leaf: leaf_tensor(leaf, "the function's result"), self._eagerly(args, kwargs))
        call = _TracedCall(self._function, *self._positional(args, kwargs))
        return call.traced.tree(emit(self._primitive(call), *call.values, *call.closure))

    def _eagerly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, nondiff = self._positional(args, kwargs)
        wrap = functools.partial(leaf_tensor, what="an argument")
        return self._function(*[x if i in nondiff else map_trees(wrap, x) for i, x in enumerate(args)])

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Sequence[int]]:
        """Rules get every argument by position, defaults included."""
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        if set(bound.kwargs) & set(kwargs):
            raise dtype_error(
                f"a function with a custom derivative takes no keyword-only arguments: {list(bound.kwargs)}"
            )
        return bound.args, sorted(positions("nondiff_argnums", self._nondiff, len(bound.args)))

    def _primitive(self, call: _TracedCall) -> Primitive:
        raise NotImplementedError


class custom_jvp(_Customised):
    """A function whose derivative is given with `defjvp`. Reverse mode follows by transposing that rule."""

    _rule: Callable[..., Any] | None = None

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(*nondiff arguments, primals, tangents) -> (result, its tangent)`, linear in the tangents."""
        require_callable("defjvp", rule)
        self._rule = rule
        return rule

    def _primitive(self, call: _TracedCall) -> Primitive:
        count, what = len(call.values), f"the JVP rule of {call.name}"

        def on_tensors(values: Sequence[Value]) -> list[Value]:
            if self._rule is None:
                raise refuse(f"{call.name} is a custom_jvp without a rule; give it one with .defjvp")
            pair = _pair(what, self._rule(*call.fixed, call.arguments(values[:count]), call.arguments(values[count:])))
            return [
                *call.results(f"the result of {what}", pair[0], values),
                *call.results(f"the tangent of {what}", pair[1], values),
            ]

        def rule(values: Sequence[Value]) -> list[Value]:
            return call.run(on_tensors, [*values[:count], *values[len(values) - count :]], values[count:])

        return CustomJvp(call.body, call.name, count, rule)


class custom_vjp(_Customised):
    """A function whose reverse-mode derivative is given with `defvjp`. It has no forward mode."""

    _rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*arguments) -> (result, residuals)`; `bwd(*nondiff arguments, residuals, cotangent)` gives a tuple
        with a cotangent, or None, for each other argument."""
        require_callable("defvjp", fwd)
        require_callable("defvjp", bwd)
        self._rules = fwd, bwd

    def _primitive(self, call: _TracedCall) -> Primitive:
        return CustomVjp(call.body, call.name, len(call.values), lambda operands: self._forward(call, operands))

    def _forward(self, call: _TracedCall, operands: Sequence[Value]) -> tuple[Sequence[Value], Rule]:
        if self._rules is None:
            raise refuse(f"{call.name} is a custom_vjp without rules; give it them with .defvjp(fwd, bwd)")
        (fwd, bwd), count, outputs = self._rules, len(call.values), len(call.body.outputs)
        residuals: list[Any] = []
        structures: list[Structure] = []

        def forward(values: Sequence[Value]) -> list[Value]:
            result, saved = _pair(f"the fwd rule of {call.name}", fwd(*call.all_arguments(call.arguments(values))))
            residuals[:], structure = flatten(saved)
            structures.append(structure)
            tensors = [leaf._value for leaf in residuals if isinstance(leaf, Tensor)]
            return [*call.results(f"the result of the fwd rule of {call.name}", result, values), *tensors]

        both = call.run(forward, operands[:count], operands[count:])
        kept = [i for i, leaf in enumerate(residuals) if isinstance(leaf, Tensor)]

        def backward(values: Sequence[Value]) -> list[Value]:
            tensors = [Tensor(rename(value, residuals[i].names)) for i, value in zip(kept, values)]
            saved = unflatten(structures[0], with_arguments(residuals, kept, tensors))
            return _cotangents(call, bwd(*call.fixed, saved, call.traced.tree(values[len(kept) :])), operands)

        def rule(values: Sequence[Value]) -> list[Value]:
            closure = values[len(kept) : len(values) - outputs]
            return call.run(backward, [*values[: len(kept)], *values[len(values) - outputs :]], closure)

        return [*both, *operands[count:]], rule


def _cotangents(call: _TracedCall, returned: Any, operands: Sequence[Value]) -> list[Value]:
    what = f"the bwd rule of {call.name}"
    types = [replace(now.type, names=then.names) for then, now in zip(call.values, operands)]
    template = unflatten(call.structure, types)
    if not isinstance(returned, tuple | list) or len(returned) != len(template):
        raise refuse(f"{what} must return a tuple of {len(template)} cotangents, but returned {flatten(returned)[1]}")
    leaves = spread_prefix(returned, template, f"what {what} returned,")
    return [
        full(0, type_)
        if leaf is None or type_.dtype not in FLOATS
        else conform(f"a cotangent from {what}", leaf, type_)
        for leaf, type_ in zip(leaves, types)
    ]
