"""The samples of elementwise functions."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom._selftest.samples.sample import on

_M = (3, 5)


def _shifted(x: Tensor) -> Tensor:
    codes = (x * 30).astype("int8")
    return x * (el.bitwise_right_shift(codes, 5) + el.bitwise_left_shift(codes.astype("uint8"), 6) // 64)


def _circular(x: Tensor) -> Tensor:
    return el.stack([el.tan(x), el.asin(x), el.acos(x), el.atan(3 * x), el.atanh(x)])


def _exponential(x: Tensor) -> Tensor:
    return el.stack(
        [el.expm1(x), el.sinh(x), el.cosh(x), el.asinh(x), el.acosh(x + 4), el.log2(x + 3), el.log10(3 - x)]
    )


def _of_two(a: Tensor, b: Tensor) -> Tensor:
    return el.stack([el.atan2(a, b), el.hypot(a, b), el.logaddexp(a, b), el.copysign(a, b)])


ELEMENTWISE_SAMPLES = {
    "circular functions": on(_circular, _M, low=-0.8, high=0.8),
    "exponential functions": on(_exponential, _M),
    "functions of two": on(_of_two, _M, (5,)),
    "shifts of narrow integers": on(_shifted, _M),
}
