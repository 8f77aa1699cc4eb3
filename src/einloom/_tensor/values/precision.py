"""The precision that `el.with_precision` asks for, while its function runs.

It belongs to the thread and not to a trace, since eager calls have none. Only the front end reads it, and writes it
into each operation, so that no transform or compiler pass depends on when it runs.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from einloom._ops.contraction import Precision
from einloom._storage.dtypes import FLOAT32, DType

PRECISIONS: dict[str, Precision] = {"float32": None, "bfloat16": "bfloat16"}


class _Asked(threading.local):
    precision: Precision = None


_asked = _Asked()


def current_precision() -> Precision:
    return _asked.precision


def rounds_operands(dtype: DType) -> bool:
    """Whether a product whose result has this dtype should take its operands in bfloat16."""
    return dtype == FLOAT32 and _asked.precision == "bfloat16"


@contextmanager
def at_precision(precision: Precision) -> Iterator[None]:
    enclosing = _asked.precision
    try:
        _asked.precision = precision
        yield
    finally:
        _asked.precision = enclosing
