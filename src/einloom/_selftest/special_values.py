"""Checks with huge numbers, infinities and NaN, which a compiler's shortcuts in arithmetic get wrong first."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._selftest.checking import MachineCheck, compiled, normal
from einloom._storage.dtypes import Array

_LOWEST = np.finfo(np.float32).min
_FLOATS = np.array([0, -0.0, 1, -1, 0.1, 2.5, -2.5, 7, np.inf, -np.inf, np.nan], np.float32)
_HARD_TO_NARROW = np.array([1 + 2**-8, 1 + 2**-11, 65520, 6e-8], np.float32)  # ties, an overflow and a subnormal
_INTEGERS = np.array([0, 1, -1, 2, -7, 7, -(2**31), 2**31 - 1], np.int32)
_EXTREMES = np.array([0, 1e-30, -1e-4, 0.5, -1, 20, -87, 100, -200, np.inf, -np.inf, np.nan], np.float32)


def special_value_checks() -> list[MachineCheck]:
    return [check._replace(of_fusion=True) for check in _checks()]


def _checks() -> Iterator[MachineCheck]:
    yield compiled("softmax of huge negative rows", lambda x: nn.softmax(x * 0.3), _huge_rows)
    yield compiled("attention with a row masked by finfo.min", nn.attention, _masked_row)
    yield compiled("arithmetic with infinities and NaN", _arithmetic, lambda _: np.meshgrid(_FLOATS, _FLOATS))
    yield compiled("arithmetic with extreme integers", _arithmetic, lambda _: np.meshgrid(_INTEGERS, _INTEGERS))
    yield compiled("functions of extreme numbers", _bounded_functions, lambda _: [_EXTREMES])
    yield compiled("conversions", _round_trips, lambda _: [np.append(_FLOATS, _HARD_TO_NARROW)])


def _huge_rows(_: np.random.Generator) -> list[Array]:
    """If the product is fused with subtracting the row's maximum, its rounding error is left, and overflows exp."""
    return [np.repeat(np.array([[-1e10], [-1e30], [_LOWEST]], np.float32), 40, axis=1)]


def _masked_row(rng: np.random.Generator) -> list[Tensor | Array]:
    """As Transformers masks a padded position. Such a row is the mean of the values."""
    mask = np.where(np.tri(20, dtype=bool), np.float32(0), _LOWEST)
    mask[3] = _LOWEST
    return [*(normal(rng, 1, 2, 20, 64) for _ in range(3)), mask]


def _arithmetic(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    results = [a // b, a % b, a * b, a - b, el.maximum(a, b), el.minimum(a, b), (a < b).astype(a.dtype)]
    return *results, a.max(1), a.argmax(1)


def _bounded_functions(x: Tensor) -> tuple[Tensor, ...]:
    """A huge result would widen the tolerance of all the others."""
    return el.minimum(el.exp(x), 2), el.log(x), el.log1p(x), el.sqrt(x), el.tanh(x), el.erf(x), nn.sigmoid(x)


def _round_trips(x: Tensor) -> tuple[Tensor, ...]:
    """Comparisons must be exact, so they tell a tie that went the wrong way, or a subnormal that was dropped."""
    narrow = [x.astype(dtype).astype("float32") for dtype in ("bfloat16", "float16")]
    return *narrow, *(y > x for y in narrow), *(y < x for y in narrow), x.astype("int32")
