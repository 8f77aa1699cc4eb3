"""Leaving some of a test's cases to `make test-all`, or to EINLOOM_TEST_ALL=1."""

import os
from itertools import cycle, product

import pytest

TRIES_ALL = bool(os.environ.get("EINLOOM_TEST_ALL"))


def slow_but(cases, *quick):
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def in_turn(many, few):
    """Each of `many` with one of `few`, for two choices that lead to no path of their own when they meet."""
    return list(product(many, few) if TRIES_ALL else zip(many, cycle(few)))
