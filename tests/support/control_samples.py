"""The samples of control functions."""

import einloom as el
from tests.support.sample import on


def _both_ways(x, w):
    """Whatever is drawn, each branch is taken once."""

    def either(predicate):
        return el.cond(predicate, lambda x: el.tanh(x @ w), lambda x: x * w[0], x)

    return either(x[0, 0] > 0) + 2 * either(x[0, 0] <= 0)


CONTROL_SAMPLES = {"cond": on(_both_ways, (2, 3), (3, 3))}
