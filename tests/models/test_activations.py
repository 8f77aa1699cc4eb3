import numpy as np
import pytest

import einloom as el
from einloom.models._families.parts import ACTIVATIONS


@pytest.mark.parametrize("transform", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_of_a_config_takes_its_limits(name, transform):
    activation, ends = ACTIVATIONS[name], el.tensor([-np.inf, np.inf])
    np.testing.assert_array_equal(transform(activation)(ends), [0, np.inf])
    np.testing.assert_allclose(transform(el.grad(lambda x: activation(x).sum()))(ends), [0, 1], rtol=1e-6)
