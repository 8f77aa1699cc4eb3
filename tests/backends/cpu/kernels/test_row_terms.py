"""Loops that keep a costly term from one walk over a row to the next."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.kernels.row_terms import worth_keeping
from tests.compiler.lowering.test_plans import steps
from tests.support.compiled import check, eps


def _three_walks(x):
    """The second needs the first's term, and the third only the second's."""
    first = el.tanh(x)
    second = el.exp(first - first.max(-1, keepdims=True))
    return second / second.sum(-1, keepdims=True)


@pytest.mark.parametrize(("length", "dtype"), [(55, "float32"), (21, "float64"), (32, "bfloat16")])
def test_kept_terms(length, dtype):
    (step,) = steps(_three_walks, (5, length))
    numbers, _ = worth_keeping(step.work)
    assert [step.work.body.terms[number].operation for number in numbers] == ["tanh", "exp"]
    check(_three_walks, np.random.default_rng(0).standard_normal((5, length)).astype(dtype), tolerance=eps(dtype))
