import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import einloom as el
from einloom._compiler.lowering.matmul import plan_matmul


def test_offsets_of_two_operands_that_both_broadcast():
    plan = plan_matmul((1, 2, 2, 3), (3, 1, 3, 4))
    assert (plan.m, plan.k, plan.n, plan.batch) == (2, 3, 4, (3, 2))
    assert plan.offsets() == ([0, 6, 0, 6, 0, 6], [0, 0, 12, 12, 24, 24])


@settings(deadline=None, derandomize=True, database=None)
@given(arrays.mutually_broadcastable_shapes(signature="(m,k),(k,n)->(m,n)", max_dims=4, max_side=3))
def test_offsets_are_those_of_numpy_broadcasting(shapes):
    plan = plan_matmul(*shapes.input_shapes)
    assert (*plan.batch, plan.m, plan.n) == shapes.result_shape
    for shape, offsets in zip(shapes.input_shapes, plan.offsets()):
        starts = np.arange(np.prod(shape)).reshape(shape)[..., 0, 0]
        assert offsets == np.broadcast_to(starts, plan.batch).ravel().tolist()


@pytest.mark.parametrize("shapes", [((2, 3), (4, 2)), ((2, 2, 3), (3, 3, 4)), ((3,), (3, 4))])
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(el.ShapeError, match="matmul"):
        plan_matmul(*shapes)
