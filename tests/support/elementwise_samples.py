"""The samples of elementwise functions."""

import einloom as el
from tests.support.sample import on

_M = (3, 5)


def _shifted(x):
    codes = (x * 30).astype("int8")
    return x * (el.bitwise_right_shift(codes, 5) + el.bitwise_left_shift(codes.astype("uint8"), 6) // 64)


ELEMENTWISE_SAMPLES = {
    "shifts of narrow integers": on(_shifted, _M),
}
