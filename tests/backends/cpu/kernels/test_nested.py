"""Products that read an operand through several axes of rows and of depth."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, check, whole_numbers
from tests.support.random_kernels import check_convolution


@pytest.mark.parametrize("seed", range(4))
def test_convolutions(seed):
    check_convolution(np.random.default_rng(seed))


@pytest.mark.parametrize("channels", [3, 98])
def test_pairs_of_bfloat16_never_straddle_two_runs(channels):
    rng = np.random.default_rng(0)
    x, weight = whole_numbers(rng, 2, 6, 7, channels), whole_numbers(rng, 20, channels, 3, 3)
    check(el.with_precision(el.nn.conv2d, "bfloat16"), x, weight)


def test_rows_with_gaps_meet_a_weight_in_panels():
    rng = np.random.default_rng(0)
    f, weight = Checked(lambda x, w: x[:, 1:] @ w.T), el.tensor(whole_numbers(rng, 150, 800))
    for _ in range(2):
        f(whole_numbers(rng, 9, 5, 800), weight)


def test_one_output_channel():
    rng = np.random.default_rng(0)
    check(el.nn.conv2d, whole_numbers(rng, 2, 6, 7, 20, dtype="bfloat16"), whole_numbers(rng, 1, 20, 3, 2))
