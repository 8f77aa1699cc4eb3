"""The costly terms that several walks over a row need, such as a softmax's exponentials. The first walk keeps them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from einloom._backends.cpu.kernels.terms import is_costly
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Body, operands_of

_LONGEST_ROW = 4096  # elements, which stay in L1


def worth_keeping(kernel: LoopKernel) -> tuple[list[int], int]:
    """Their numbers, and the length of a row."""
    length = kernel.reduced[0] if len(kernel.reduced) == 1 and kernel.along_rows else None
    if not isinstance(length, int) or length > _LONGEST_ROW or not any(map(is_costly, kernel.body.terms)):
        return [], 0
    body = kernel.body
    walks = [[store.term for store in body.stores if not store.per_row]]
    body.compute_rows(lambda reductions: walks.append([term.operand for term in reductions.values()]), lambda _: None)
    needed = Counter(number for walk in walks for number in _computed_for(body, walk))
    return [number for number, times in sorted(needed.items()) if times > 1 and is_costly(body.terms[number])], length


def _computed_for(body: Body, wanted: Iterable[int]) -> set[int]:
    """At each element."""
    found, pending = set(), list(wanted)
    while pending:
        number = pending.pop()
        if number not in found and not body.terms[number].per_row:
            found.add(number)
            pending += operands_of(body.terms[number])
    return found
