"""Lets the command show that a program's kernels are being compiled. A library says nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias, TypeVar

T = TypeVar("T")
# Takes the number of kernels, and gives what to call with the number that are done.
Display: TypeAlias = Callable[[int], AbstractContextManager[Callable[[int], None]]]

_FEWEST_KERNELS = 10  # fewer are soon done, and may come in the middle of an answer
_display: Display | None = None


@contextmanager
def displaying(display: Display) -> Iterator[None]:
    """For all threads."""
    global _display
    before, _display = _display, display
    try:
        yield
    finally:
        _display = before


def compile_each(compile_one: Callable[[T], None], kernels: Sequence[T]) -> None:
    if _display is None or len(kernels) < _FEWEST_KERNELS:
        for kernel in kernels:
            compile_one(kernel)
        return
    with _display(len(kernels)) as advance:
        for done, kernel in enumerate(kernels, 1):
            compile_one(kernel)
            advance(done)
