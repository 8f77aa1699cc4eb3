"""The costly terms that several walks over a row need, such as a softmax's exponentials. The first walk keeps them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from einloom._backends.cpu.kernels.terms import is_costly
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Body, Reduction, operands_of

_LONGEST_ROW = 4096  # elements, which stay in L1


def worth_keeping(kernel: LoopKernel) -> tuple[list[int], int]:
    """Their numbers, and the length of a row."""
    length = kernel.reduced[0] if len(kernel.reduced) == 1 and kernel.along_rows else None
    if not isinstance(length, int) or length > _LONGEST_ROW or not any(map(is_costly, kernel.body.terms)):
        return [], 0
    body = kernel.body
    reducing = _reducing_walks(body)
    walks = [[term.operand for term in reductions.values()] for reductions in reducing]
    if not (reducing and stores_with(body, reducing[-1])):
        walks.append([])
    walks[-1] += [store.term for store in body.stores if not store.per_row]
    needed = Counter(number for walk in walks for number in _computed_for(body, walk))
    return [number for number, times in sorted(needed.items()) if times > 1 and is_costly(body.terms[number])], length


def stores_with(body: Body, reductions: dict[int, Reduction]) -> bool:
    """Whether the walk for these can do the stores too. Only the last may, since a store can replace an operand."""
    if reductions != _reducing_walks(body)[-1]:
        return False
    later = set(reductions)
    for number, term in enumerate(body.terms):
        if not later.isdisjoint(operands_of(term)):
            later.add(number)
    return later.isdisjoint(store.term for store in body.stores if not store.per_row)


def _reducing_walks(body: Body) -> list[dict[int, Reduction]]:
    walks: list[dict[int, Reduction]] = []
    body.compute_rows(walks.append, lambda _: None)
    return walks


def _computed_for(body: Body, wanted: Iterable[int]) -> set[int]:
    """At each element."""
    found, pending = set(), list(wanted)
    while pending:
        number = pending.pop()
        if number not in found and not body.terms[number].per_row:
            found.add(number)
            pending += operands_of(body.terms[number])
    return found
