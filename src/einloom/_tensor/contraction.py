"""The ways to write a contraction."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from itertools import combinations

import numpy as np

from einloom._errors import warn
from einloom._ir.extents import Extent, largest_size
from einloom._ir.types import distinct_names
from einloom._ir.value import Value
from einloom._ops import contraction, reductions, shapes
from einloom._ops import elementwise as ew
from einloom._storage.dtypes import BOOL
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.matmul import Labelled, drop_stretched, matrix_product
from einloom._tensor.values.naming import names_of
from einloom._tensor.values.operands import (
    axes_of,
    axis_of,
    dtype_error,
    require_alike,
    require_same_extent,
    shape_error,
    show,
    value_of,
    values_of,
)
from einloom._tensor.values.precision import current_precision
from einloom._tensor.values.shaping import common_shape


def matmul(x1: Operand, x2: Operand) -> Tensor:
    """The matrix product, with NumPy's broadcasting on every batch axis."""
    return Tensor(matrix_product(x1, x2))


def contract(x: Operand, w: Operand, axis: Axis | Sequence[Axis]) -> Tensor:
    """Multiply and sum over the named axes. The result has the other shared names, then x's, then w's."""
    return contract_by_name(x, w, axis, precision=None)


def contract_by_name(x: Operand, w: Operand, axis: Axis | Sequence[Axis], precision: contraction.Precision) -> Tensor:
    a, b = value_of(x), value_of(w)
    left, right = names_of("contract", a), names_of("contract", b)
    summed = [left[number] for number in axes_of("contract", a, axis)]
    operation = "contract over " + ", ".join(f'"{name}"' for name in summed)
    for name in summed:
        if name not in right:
            raise shape_error(f'{operation}: {show(b, "w")} has no axis "{name}" to pair with {show(a, "x")}')
    shared = [name for name in left if name in right]
    for name in shared:
        require_same_extent(operation, name, a, b)
    result = [name for name in dict.fromkeys([*shared, *left, *right]) if name not in summed]
    return Tensor(contraction.contract_as_typed(a, left, b, right, result, precision or current_precision()))


def dot_general(a: Operand, b: Operand, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes] = ((), ())) -> Tensor:
    """XLA's general product. The result has the batch axes, then a's others, then b's."""
    left, right = values_of(a, b)
    return _general_product("dot_general", left, right, contract, batch)


@explains_keywords
def tensordot(x1: Operand, x2: Operand, axes: int | tuple[Axes, Axes] = 2) -> Tensor:
    """Sum over the last `axes` axes of x1 and the first of x2, or over a pair of lists of axes."""
    a, b = values_of(x1, x2)
    if isinstance(axes, tuple | list) and len(axes) == 2:
        return _general_product("tensordot", a, b, (axes[0], axes[1]), ((), ()))
    if not isinstance(axes, int | np.integer):
        raise dtype_error(f"tensordot: axes must be a number, or a pair of the axes of x1 and of x2, not {axes!r}")
    if not 0 <= axes <= min(a.rank, b.rank):
        raise shape_error(f"tensordot: {show(a, 'x1')} and {show(b, 'x2')} do not have {axes} axes to sum over")
    return _general_product("tensordot", a, b, (list(range(-axes, 0)), list(range(axes))), ((), ()))


@explains_keywords
def vecdot(x1: Operand, x2: Operand, *, axis: Axis = -1) -> Tensor:
    """The sum of products along `axis`. The other axes broadcast, or go by name as in `contract`."""
    a, b = values_of(x1, x2)
    require_alike("vecdot", [a, b])
    summed = axis_of("vecdot", a, axis), axis_of("vecdot", b, axis)
    if a.names and b.names:
        if a.names[summed[0]] != b.names[summed[1]]:
            raise shape_error(f"vecdot: axis {axis} of {show(a, 'x1')} and of {show(b, 'x2')} differ; give a name")
        return contract(Tensor(a), Tensor(b), a.names[summed[0]])
    a, b = [shapes.move_axis(x, along, x.rank - 1) for x, along in zip((a, b), summed)]
    if a.shape[-1] != b.shape[-1]:
        raise shape_error(f"vecdot: the vectors along axis {axis} differ in length ({a.shape[-1]} vs {b.shape[-1]})")
    shape = common_shape("vecdot", [a.shape, b.shape])
    labels, extents = tuple(range(len(shape))), dict[Hashable, Extent](enumerate(shape))
    left, right = [drop_stretched(Labelled(x, labels[-x.rank :]), extents) for x in (a, b)]
    return Tensor(contraction.contract_as_typed(*left, *right, labels[:-1], current_precision()))


def _general_product(
    operation: str, x: Value, y: Value, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes]
) -> Tensor:
    left: list[Hashable] = [("a", axis) for axis in range(x.rank)]
    right: list[Hashable] = [("b", axis) for axis in range(y.rank)]
    free, paired = {*left, *right}, {}
    for role, (of_a, of_b) in (("batch", batch), ("contract", contract)):
        own, other = axes_of(operation, x, of_a), axes_of(operation, y, of_b)
        if [x.shape[axis] for axis in own] != [y.shape[axis] for axis in other]:
            raise shape_error(f"{operation}: {show(x, 'a')} and {show(y, 'b')} disagree on {role}={(of_a, of_b)}")
        paired[role] = [left[axis] for axis in own]
        for i, j in zip(own, other):
            if not {left[i], right[j]} <= free:
                raise shape_error(f"{operation}: contract={contract} and batch={batch} share an axis")
            free -= {left[i], right[j]}
            right[j] = left[i]
    result = [*paired["batch"], *[label for label in left + right if label in free]]
    return Tensor(contraction.contract_as_typed(x, left, y, right, result, current_precision()))


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """NumPy's einsum. It works by position; names carry over if they label the result without conflict."""
    values = values_of(*operands)
    terms, result = _parse(subscripts, values)
    extents: dict[Hashable, Extent] = {}
    names: dict[Hashable, str] = {}
    for value, labels in terms:
        names = dict(zip(labels, value.names or ())) | names
        for label, extent in zip(labels, value.shape):
            if extent != 1 and extents.get(label, 1) not in (1, extent):
                listed = ", ".join(map(show, values))
                raise shape_error(f"einsum {subscripts!r}: {listed} disagree on {label} ({extents[label]} vs {extent})")
            extents[label] = extent if extents.get(label, 1) == 1 else extents[label]
    _warn_of_joined_names(subscripts, terms)
    terms = [_diagonal(drop_stretched(term, extents)) for term in terms]

    def wanted(*used: int) -> set[Hashable]:
        return {*result, *[label for i, term in enumerate(terms) if i not in used for label in term.labels]}

    def labels_after(pair: tuple[int, int]) -> tuple[Hashable, ...]:
        kept = wanted(*pair)
        joined = dict.fromkeys(terms[pair[0]].labels + terms[pair[1]].labels)
        return result if len(terms) == 2 else tuple(label for label in joined if label in kept)

    for i in range(len(terms)):
        terms[i] = _sum_except(terms[i], wanted(i))
    while len(terms) > 1:
        pairs = combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: largest_size(tuple(extents[label] for label in labels_after(pair))))
        labels = labels_after((i, j))
        terms[i] = Labelled(contraction.contract_as_typed(*terms[i], *terms[j], labels, current_precision()), labels)
        del terms[j]
    ordered = shapes.permute(terms[0].value, [terms[0].labels.index(label) for label in result])
    return Tensor(shapes.rename(ordered, distinct_names(map(names.get, result))))


def _warn_of_joined_names(subscripts: str, terms: Sequence[Labelled]) -> None:
    """Axes that were put in another order by mistake go unnoticed wherever their extents agree."""
    first_names: dict[Hashable, str] = {}
    for value, labels in terms:
        for label, name in zip(labels, value.names or ()):
            first = first_names.setdefault(label, name)
            if first != name:
                joiner = f"the letter {label}" if isinstance(label, str) else "the ellipsis"
                warn(
                    f'einsum {subscripts!r}: {joiner} joins the axes "{first}" and "{name}", since einsum goes by '
                    "position; if that is meant, give them one name or pass the tensors .unnamed()"
                )
                return


def _parse(subscripts: str, values: Sequence[Value]) -> tuple[list[Labelled], tuple[Hashable, ...]]:
    """Letters stand for themselves, and an ellipsis for numbers that count axes from its right end."""
    term = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    if not re.fullmatch(rf"{term}(,{term})*(->{term})?", text):
        raise argument_error(f"einsum: cannot read {subscripts!r}; it should look like 'bij,bjk->bik'")
    inputs, arrow, output = text.partition("->")
    if inputs.count(",") + 1 != len(values):
        raise argument_error(f"einsum {subscripts!r} has {inputs.count(',') + 1} operands, but got {len(values)}")

    def spell(written: str, hidden: int) -> tuple[Hashable, ...]:
        before, dots, after = written.partition("...")
        return (*before, *(reversed(range(hidden)) if dots else ()), *after)

    terms = [Labelled(x, spell(s, x.rank - len(s) + 3)) for x, s in zip(values, inputs.split(","))]
    for value, labels in terms:
        if len(labels) != value.rank:
            raise shape_error(f"einsum {subscripts!r}: {show(value)} does not have {len(labels)} axes")
    hidden = len({label for x in terms for label in x.labels if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = spell(output, hidden)
    if len(set(result)) < len(result) or not set(result) <= {label for x in terms for label in x.labels}:
        raise argument_error(f"einsum {subscripts!r}: each output letter must appear once there, and in an operand")
    return terms, result


def _reduce(x: Value, axes: Sequence[int]) -> Value:
    return reductions.reduce("max" if x.dtype == BOOL else "sum", x, axes)


def _diagonal(x: Labelled) -> Labelled:
    value, labels = x
    for axis in reversed(range(len(labels))):
        first = labels.index(labels[axis])
        if first != axis:
            on_diagonal = ew.equal(shapes.iota(value.shape, first), shapes.iota(value.shape, axis))
            value, labels = _reduce(ew.select(on_diagonal, value, 0), [axis]), labels[:axis] + labels[axis + 1 :]
    return Labelled(value, labels)


def _sum_except(x: Labelled, kept: set[Hashable]) -> Labelled:
    summed = [axis for axis, label in enumerate(x.labels) if label not in kept]
    return Labelled(_reduce(x.value, summed), tuple(label for label in x.labels if label in kept))
