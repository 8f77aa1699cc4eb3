"""The kernels of recurrences, as plain data like those in `kernels`."""

from __future__ import annotations

from typing import NamedTuple

from einloom._compiler.lowering.terms import Size


class RecurrenceKernel(NamedTuple):
    tokens: Size
