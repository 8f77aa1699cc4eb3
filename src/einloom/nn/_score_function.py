"""Tracing the `score=` of attention, and the `at` that it is given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from einloom._errors import TraceError
from einloom._ir.builder import Builder, origin
from einloom._ir.extents import Extent, product
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType
from einloom._ir.value import Value, scalar
from einloom._ops import elementwise as ew
from einloom._storage.dtypes import BOOL, INT64, DType
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import as_bare, as_type, dtype_error, is_operand, shape_error, show

_HEAD_NAMES = "kv_heads", "heads", "head", "group"  # outermost first


class OuterAxes(NamedTuple):
    """The axes of the queries besides their position and their features, and which of them count rows and heads.

    None means that the names do not tell.
    """

    outer: TensorType
    batch: Sequence[int] | None
    head: Sequence[int] | None


def axes_by_name(extents: Mapping[str, Extent]) -> OuterAxes:
    names = tuple(extents)
    batch, head = ([names.index(name) for name in own if name in names] for own in (["batch"], _HEAD_NAMES))
    all_known = len(batch) + len(head) == len(names)  # any other axis might be one of heads
    outer = TensorType(INT64, tuple(extents.values()), names or None)
    return OuterAxes(outer, batch if batch or all_known else None, head if all_known else None)


class ScorePosition:
    """Where a score lies, in int64 scalars. `at["name"]` is the position along a named axis of the queries."""

    def __init__(self, query: Value, key: Value, outer: Sequence[Value], axes: OuterAxes) -> None:
        self._query, self._key, self._outer, self._axes = query, key, outer, axes

    @property
    def query(self) -> Tensor:
        """Counted like the keys: the last query has the position of the last filled key."""
        return Tensor(self._query)

    @property
    def key(self) -> Tensor:
        return Tensor(self._key)

    @property
    def head(self) -> Tensor:
        """The number of the query's head, among all of them."""
        return self._number("head", self._axes.head)

    @property
    def batch(self) -> Tensor:
        return self._number("batch", self._axes.batch)

    def __getitem__(self, name: str) -> Tensor:
        names = self._axes.outer.names or ()
        if not isinstance(name, str) or name not in names:
            known = f"it takes one of {list(names)}" if names else "q has no named axes for heads or rows"
            raise shape_error(
                f"attention: at[{name!r}] is not a position, since {known}; "
                "there are also at.query, at.key, at.head and at.batch"
            )
        return Tensor(self._outer[names.index(name)])

    def _number(self, role: str, axes: Sequence[int] | None) -> Tensor:
        outer = self._axes.outer
        if axes is None:
            raise shape_error(
                f"attention: at.{role} has no clear meaning among the axes {show(outer)} of q, since only "
                f'"batch" and {list(_HEAD_NAMES)} are known; use at["name"] for the position along any axis'
            )
        number = self._outer[axes[0]] if axes else scalar(0, INT64)
        for axis in axes[1:]:
            if outer.shape[axis] != 1:
                number = ew.add(ew.multiply(number, outer.shape[axis]), self._outer[axis])
        return Tensor(number)


def trace_score(
    function: Callable[[Tensor, ScorePosition], Operand], dtype: DType, axes: OuterAxes
) -> tuple[Graph, list[Value]]:
    """A graph of the score, the query, the key, each outer position and the captures; and those captures."""
    if not callable(function):
        raise dtype_error(
            f"attention: score must be a function of a score and its position, not a {type(function).__name__}; "
            "pass a tensor of biases as mask="
        )
    _require_two_arguments(function)
    with Builder() as builder, origin(None):
        # The score has an axis so that reducing it leaves an operation to refuse. Reducing a scalar would leave none.
        (score,) = builder.add_inputs([TensorType(dtype, (1,))])
        query, key, *outer = builder.add_inputs([TensorType(INT64, ())] * (2 + len(axes.outer.shape)))
        try:
            result = function(Tensor(score), ScorePosition(query, key, outer, axes))
        except TraceError as error:
            advice = "choose with el.where, and make an el.tensor of a list or an array before indexing it"
            raise TraceError(f"attention: score is traced, so {advice}: {error}") from error
        return builder.finish([_as_score(result, dtype)]).pruned(), list(builder.captures)


def _require_two_arguments(function: Callable[..., Operand]) -> None:
    """PyTorch's `score_mod` takes five."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # as for some built-in functions
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise dtype_error(
            f"attention: score is called as score(s, at), but takes {signature}; "
            "the positions are at.batch, at.head, at.query and at.key"
        ) from None


def _as_score(result: Operand, dtype: DType) -> Value:
    if not is_operand(result):
        raise dtype_error(f"attention: score must return a tensor, the new score, not a {type(result).__name__}")
    value = as_bare(result)._value
    if value.dtype == BOOL:
        raise dtype_error("attention: score returned a boolean; to hide keys, return el.where(seen, s, -math.inf)")
    if product(value.shape) != 1:
        raise shape_error(
            f"attention: score must be elementwise, but it turned one score into {show(value)}; "
            "index what it closes over by position, as in slopes[at.head]"
        )
    return as_type(result, dtype)
