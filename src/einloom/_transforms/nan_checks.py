"""`debug.check_nans`: a call into einloom fails if it would hand a NaN back to its caller.

Many functions and derivatives make a NaN on the way and then mask it, as `where` does for the side that it does not
take. So a NaN is only noted when it is made. Whether it matters shows when the call returns, which Python's profiling
hook reports; that is installed from the first NaN until then.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from einloom._errors import NotFiniteError, outermost_library_frame
from einloom._ir.builder import context
from einloom._ir.extents import Binding
from einloom._ir.graph import Graph
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value
from einloom._storage.storage import Source
from einloom._tensor.tensor import Tensor
from einloom._transforms.nan_causes import NanCauses
from einloom._trees import flatten


@contextmanager
def check_nans() -> Iterator[None]:
    """In this thread, any eager operation or compiled function whose result holds a NaN raises an error.

    It is a `FloatingPointError` too, and names the operation that made the NaN and its source line.
    """
    enclosing, context.watch = context.watch, _NanWatch()
    try:
        yield
    finally:
        context.watch = enclosing


class _NanWatch:
    def __init__(self) -> None:
        self._causes = NanCauses()
        self._awaited: set[FrameType] = set()  # several, if the library calls a user's code that calls the library
        self._depth = 0

    def run(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        with self._following():
            results = self._causes.run(primitive, operands)
        self._check_on_return(results)
        return results

    def after_compiled(
        self, graph: Graph, binding: Binding, arguments: Sequence[Source], results: Sequence[Value], at_once: bool
    ) -> None:
        with self._following():
            self._causes.explain(graph, binding, arguments, results)
        if at_once:
            self._check(results)
        else:
            self._check_on_return(results)

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Inside, as in the body of a loop, nothing is on its way to the caller yet."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _check_on_return(self, results: Sequence[Value]) -> None:
        if self._depth or not self._causes:
            return
        if sys.getprofile() not in (None, self._on_event):
            self._check(results)  # a profiler has the hook, so this cannot wait
            return
        self._awaited.add(outermost_library_frame())
        sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, returned: Any) -> None:
        if event != "return" or frame not in self._awaited:
            return
        self._awaited.remove(frame)
        if not self._awaited:
            sys.setprofile(None)
        tensors = [leaf for leaf in flatten(returned)[0] if isinstance(leaf, Tensor)]
        self._check(value for tensor in tensors for value in (tensor._value, tensor._exact) if value is not None)

    def _check(self, results: Iterable[Value]) -> None:
        first = min(filter(None, map(self._causes.of, results)), default=None)
        if first is not None:
            self._awaited.clear()  # Python removes a hook that raises
        if not self._awaited:
            self._causes.forget()
        if first is not None:
            raise NotFiniteError(first.message)
