import numpy as np
import pytest

import einloom as el


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "min", "any", "all", "argmax"])
def test_an_array_to_write_into_is_refused_rather_than_left_as_it_was(name):
    x = el.tensor([1.0, 3.0])
    with pytest.raises(TypeError, match="cannot write into out="):
        getattr(x, name)(out=np.zeros(()))
    assert getattr(np, name)(x) == getattr(np, name)(x.numpy())
