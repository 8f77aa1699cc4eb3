"""`x[...]`."""

from __future__ import annotations

from typing import Any

from einloom._ir.value import Value
from einloom._tensor.values.entries import parse, without_masks
from einloom._tensor.values.selection import Selection


def getitem(value: Value, index: Any) -> Value:
    return Selection(value, without_masks(parse(value, index))).read()
