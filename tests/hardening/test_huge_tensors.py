"""Tensors of more than 2³¹ elements. They are mostly untouched zeros, so that few of their pages are ever resident."""

import numpy as np
import pytest

import einloom as el
from einloom._storage.allocation import _capacity

ROWS, COLUMNS = 2**21 + 3, 1024
MARKS = {(5, 7): 1, (2**20 + 1, 1): 2, (2**21, 0): 4, (ROWS - 1, COLUMNS - 1): 8}

pytestmark = pytest.mark.skipif(_capacity() < 14 << 30, reason="needs 14 GiB of memory")


@pytest.fixture(scope="module")
def huge():
    x = np.zeros((ROWS, COLUMNS), np.float16)
    for place, value in MARKS.items():
        x[place] = value
    return x


def marks_in(array):
    flat = np.flatnonzero(np.asarray(array).view(np.int16))
    return {divmod(int(i), array.shape[-1]): float(np.asarray(array).flat[i]) for i in flat}


def test_reductions(huge):
    total, where, columns = el.jit(lambda x: (x.sum(), el.argmax(x), x.max(0)))(huge)
    assert (total.item(), where.item()) == (15, huge.size - 1)
    assert marks_in(columns) == {(0, column): value for (_, column), value in MARKS.items()}


def test_elementwise_and_reversed(huge):
    doubled = el.jit(lambda x: x[::-1] * 2)(huge)
    assert marks_in(doubled) == {(ROWS - 1 - row, column): 2 * value for (row, column), value in MARKS.items()}


def test_gathers_and_windows(huge):
    flat, last = huge.reshape(-1), np.int64(huge.size - 1)
    assert el.jit(el.take)(flat, np.array([2**31, -1, last, 2**31 + 1])).numpy().tolist() == [4, 8, 8, 0]
    assert el.jit(el.take)(flat, np.int32([-1])).item() == 8
    assert marks_in(el.jit(lambda x, i: el.take(x, i, 0))(huge, np.int32([-1, 2**21]))) == {(0, 1023): 8, (1, 0): 4}
    assert el.jit(lambda x, i: el.dynamic_slice(x, i, 2, 0))(flat, last - 1).numpy().tolist() == [0, 8]
    with pytest.raises(IndexError, match=str(huge.size)):
        el.jit(el.take)(flat, np.array([huge.size]))


def test_scattering(huge):
    added = el.jit(el.scatter_add)(huge, np.int32([2**21 + 1]), np.eye(1, COLUMNS, 9, np.float16))
    assert marks_in(added) == MARKS | {(2**21 + 1, 9): 1}


def test_products(huge):
    rows, columns = el.jit(lambda x: (x @ el.ones((COLUMNS, 1), x.dtype), el.ones((1, ROWS), x.dtype) @ x))(huge)
    assert marks_in(rows) == {(row, 0): value for (row, _), value in MARKS.items()}
    assert marks_in(columns) == {(0, column): value for (_, column), value in MARKS.items()}


def test_attention_over_a_huge_cache(huge):
    query = np.eye(1, COLUMNS, COLUMNS - 1, np.float16) * 100
    attended = el.jit(lambda q, k: el.nn.attention(q, k, k, scale=1.0))(query[None], huge[None])
    assert marks_in(attended[0]) == {(0, COLUMNS - 1): 8}


def test_a_range():
    assert el.jit(lambda: el.arange(2**31 + 5).max())().item() == 2**31 + 4
