"""How a product with a quantised weight rounds its other operand: to 8 bits, in runs of 32 that share a step."""

from __future__ import annotations

import numpy as np

from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.reductions import reduce
from einloom._ops.shapes import expand, reshape
from einloom._storage.dtypes import FLOAT32, Array

RUN = 32
LARGEST_CODE = 127
SMALLEST_PEAK = 2.0**-120  # a run with nothing larger becomes zeros, since the step's inverse would overflow
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits


def rounded_array(rows: Array) -> Array:
    """Along the last axis. A run that is not all finite becomes NaN."""
    runs = rows.reshape(-1, RUN)
    peak = np.abs(runs).max(-1, keepdims=True)
    inverse = np.where(peak > SMALLEST_PEAK, LARGEST_CODE / peak, 0)
    rounded: Array = np.rint(runs * inverse) * (peak * (1 / LARGEST_CODE))
    return rounded.reshape(rows.shape)


def rounded_rows(rows: Value) -> Value:
    """The same as operations, for where no kernel multiplies in integers."""
    runs = reshape(ew.cast(rows, FLOAT32), (*rows.shape[:-1], rows.shape[-1] // RUN, RUN))
    last = [runs.rank - 1]
    peak = reduce("max", ew.absolute(runs), last)
    inverse = ew.select(ew.less(SMALLEST_PEAK, peak), ew.divide(LARGEST_CODE, peak), 0)
    scaled = ew.multiply(runs, expand(inverse, runs.type, last))
    codes = ew.subtract(ew.add(scaled, ROUNDER), ROUNDER)
    return reshape(ew.multiply(codes, expand(ew.multiply(peak, 1 / LARGEST_CODE), runs.type, last)), rows.shape)
