"""The results at the edges that the host's tests hold, on each device."""

import numpy as np
import pytest

import einloom as el
from tests.support.models import tiny_folder
from tests.support.numbers import ACTIVATIONS, SUMS, check_limits, check_scatter_add, check_summed_gradient, eagerly


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_an_activation_and_its_derivatives_reach_their_limits(device, name, transform):
    check_limits(name, "float32", transform, device)


@pytest.mark.parametrize("name", SUMS)
def test_a_16_bit_gradient_is_summed_in_float32(device, name):
    check_summed_gradient(name, "bfloat16", el.jit, device)


def test_so_are_eager_sums(device):
    check_summed_gradient("subscript", "float16", eagerly, device)
    check_scatter_add("float16", eagerly, device)


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_logit_that_is_not_a_number_is_an_error(device, temperature):
    model = el.models.load(tiny_folder(), device=device)
    table = model.params["lm_head.weight"]
    spoilt = np.array(table)
    spoilt[77] = np.nan
    broken = model.with_params(model.params | {"lm_head.weight": el.tensor(spoilt, table.names)})
    with pytest.raises(el.Error, match=r"not finite: 1 of \d+ are NaN"):
        broken.generate([5, 6], 2, temperature)
