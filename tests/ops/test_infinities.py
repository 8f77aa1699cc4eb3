import numpy as np
import pytest

import einloom as el
from tests.support.compiled import FLOATS, assert_close
from tests.support.numbers import ACTIVATIONS, check_limits, eagerly


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_an_activation_and_its_derivatives_reach_their_limits(name, dtype, transform):
    check_limits(name, dtype, transform)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_so_does_one_in_the_epilogue_of_a_product(name):
    activation, values, _ = ACTIVATIONS[name]
    layer = el.jit(lambda x, w, bias: activation(x @ w + bias))
    result = layer(el.ones((7, 16)), el.ones((16, 40)), np.float32([-np.inf, np.inf] * 20))
    assert_close(result, np.tile(np.float32(values), (7, 20)))
