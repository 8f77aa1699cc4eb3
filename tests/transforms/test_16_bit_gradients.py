"""However a 16-bit tensor is read, its gradient is summed in float32."""

from functools import partial

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import assert_close
from tests.support.numbers import SUMS, check_scatter_add, check_summed_gradient, eagerly

HALVES = ["float16", "bfloat16"]
WAYS = {
    "eager": eagerly,
    "compiled": el.jit,
    "rows in shards": partial(el.jit, shard={"vocab": 2}),
    "columns in shards": partial(el.jit, shard={"embed": 2}),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("way", WAYS)
def test_small_terms_survive_large_ones(name, dtype, way):
    check_summed_gradient(name, dtype, WAYS[way])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_scatter_add_rounds_once(dtype, transform):
    check_scatter_add(dtype, transform)


@pytest.mark.parametrize("shard", [None, {"vocab": 2}, {"seq": 3}])
def test_a_row_that_is_looked_up_a_thousand_times(shard):
    gradient = el.grad(lambda w, ids: el.take(w, ids, axis="vocab").astype("float32").sum())
    table, ids = el.ones((2, 1), "bfloat16", names=("vocab", "embed")), el.zeros(1000, "int32", names=("seq",))
    assert_close(el.jit(gradient, shard=shard)(table, ids), np.array([[1000], [0]]).astype("bfloat16"))


def test_terms_too_small_for_float16_add_up():
    gradient = el.grad(lambda w: (w[np.zeros(4096, np.int32)].astype("float32") * 2.0**-30).sum())
    assert el.jit(gradient)(el.ones(1, "float16")).item() == 2.0**-18


def test_the_pullback_of_a_program_sums_so_too():
    program = el.trace(SUMS["subscript"], el.spec("bfloat16", (2, 3)))
    (gradient,) = el.pullback(el.linearize(program, wrt=(0,)))(el.ones((2, 3), "bfloat16"), 1.0)
    assert_close(gradient, np.array([[5, 5, 5], [0, 0, 0]]).astype("bfloat16"))
