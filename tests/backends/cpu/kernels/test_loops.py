"""The shapes of loop that have a path of their own."""

import numpy as np
import pytest

from tests.support.compiled import check, whole_numbers
from tests.support.random_kernels import check_transposing


@pytest.mark.parametrize("seed", range(5))
def test_transposing(seed):
    check_transposing(np.random.default_rng(seed))


def test_rows_of_every_kind_of_length():
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, 5, length) for length in (3, 8, 16, 24, 36, 48, 1024 + 48, 1024 + 131)]
    check(lambda xs: [(x.sum(0), x.max(1), x - x.min(1, keepdims=True)) for x in xs], arrays)
