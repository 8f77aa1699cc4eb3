"""`with_precision`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from einloom._storage.dtypes import DType
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.precision import PRECISIONS, at_precision
from einloom._transforms.tracing import require_callable


def with_precision(f: Callable[..., Any], precision: str | DType) -> Callable[..., Any]:
    """`f`, in which float32 contractions and attention round their operands to `precision`.

    Their sums and results stay float32. The innermost call decides, so "float32" keeps a part exact.
    """
    require_callable("with_precision", f)
    name = precision.name if isinstance(precision, np.dtype) else precision
    if not isinstance(name, str) or name not in PRECISIONS:
        raise argument_error(f'with_precision: precision must be "float32" or "bfloat16", not {precision!r}')

    @functools.wraps(f, updated=())
    def at_that_precision(*args: Any, **kwargs: Any) -> Any:
        with at_precision(PRECISIONS[name]):
            return f(*args, **kwargs)

    return at_that_precision
