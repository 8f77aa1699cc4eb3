"""`einsum`, as contractions of two operands at a time."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from itertools import combinations

from einloom._errors import warn
from einloom._ir.extents import Extent, largest_size
from einloom._ir.types import distinct_names
from einloom._ir.value import Value
from einloom._ops import contraction, reductions, shapes
from einloom._ops import elementwise as ew
from einloom._ops.rules import addition
from einloom._storage.dtypes import DType
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import BareTensor, Operand
from einloom._tensor.values.matmul import Labelled, drop_stretched
from einloom._tensor.values.operands import (
    common_dtype,
    shape_error,
    show,
    values_of,
)
from einloom._tensor.values.precision import current_precision


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """NumPy's einsum. It works by position; names carry over if they label the result without conflict."""
    values = values_of(*operands)
    terms, result = _parse(subscripts, values)
    dtype = common_dtype(list(map(BareTensor, values)))  # in which every partial result is summed too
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
        terms[i] = _sum_except(terms[i], wanted(i), dtype)
    while len(terms) > 1:
        pairs = combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: largest_size(tuple(extents[label] for label in labels_after(pair))))
        terms[i] = _product(terms[i], terms[j], labels_after((i, j)), dtype)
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
    return reductions.reduce(addition(x.dtype), x, axes)


def _diagonal(x: Labelled) -> Labelled:
    value, labels = x
    for axis in reversed(range(len(labels))):
        first = labels.index(labels[axis])
        if first != axis:
            on_diagonal = ew.equal(shapes.iota(value.shape, first), shapes.iota(value.shape, axis))
            value, labels = _reduce(ew.select(on_diagonal, value, 0), [axis]), labels[:axis] + labels[axis + 1 :]
    return Labelled(value, labels)


def _sum_except(x: Labelled, kept: set[Hashable], dtype: DType) -> Labelled:
    summed = [axis for axis, label in enumerate(x.labels) if label not in kept]
    if not summed:
        return x
    return Labelled(_reduce(ew.cast(x.value, dtype), summed), tuple(label for label in x.labels if label in kept))


def _product(a: Labelled, b: Labelled, labels: tuple[Hashable, ...], dtype: DType) -> Labelled:
    """One operand in `dtype` is enough, since the contraction converts the other."""
    first = a.value if b.value.dtype == dtype else ew.cast(a.value, dtype)
    return Labelled(contraction.contract_as_typed(first, a.labels, *b, labels, current_precision()), labels)
