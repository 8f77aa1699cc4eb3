"""The samples of the grouped contraction."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._selftest.samples.pages import apply
from einloom._selftest.samples.sample import on, wide
from einloom._storage.dtypes import Array

_CHOICES = np.array([[2, 0], [-1, 2], [0, 2]])


def in_one_chain(rows: Tensor, matrices: Tensor, groups: Tensor | Array) -> Tensor:
    """As adapters multiply: `[m, k]` by `[groups, k, n]`."""
    return apply(GroupedContract((1,), np.dtype(rows.dtype), one_chain=True), rows, matrices, groups)


def _by_choice(x_names: str, w_names: str, over: str | tuple[str, ...]) -> Callable[..., Tensor]:
    def function(x: Tensor, w: Tensor) -> Tensor:
        groups = el.tensor(_CHOICES, ("seq", "choice"))
        return el.grouped_contract(x.named(*x_names.split()), w.named(*w_names.split()), groups, over).unnamed()

    return function


GROUPED_SAMPLES = {
    "grouped product in one chain": on(
        lambda x, w: in_one_chain(wide(x), w, np.array([1, -1, 0])).astype(x.dtype), (3, 5), (2, 5, 4)
    ),
    "grouped product of shared rows": on(_by_choice("seq k", "expert n k", "k"), (3, 5), (3, 4, 5)),
    "grouped product over two axes": on(
        _by_choice("j choice k seq", "k n expert j half", ("j", "k")), (2, 2, 3, 3), (3, 2, 3, 2, 2)
    ),
    "grouped outer product": on(
        lambda a, b: apply(GroupedOuter(3, np.dtype(a.dtype)), a, b, _CHOICES), (3, 2, 4), (3, 2, 2, 3)
    ),
}
