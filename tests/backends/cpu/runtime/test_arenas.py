"""A program runs in the arena of a larger one while that is idle."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from einloom._backends.cpu.runtime import arenas
from einloom._transforms.jit import Jitted

WIDTH = 4096
FEW, MANY = 1152, 1536  # rows, of which even the few need more than is worth lending


@pytest.fixture(autouse=True)
def only_these_arenas(monkeypatch):
    monkeypatch.setattr(arenas, "_on_offer", weakref.WeakSet())


def called(rows):
    """A call that has run. Its intermediate values differ from those of any other number of rows."""
    x, w = np.full((rows, 16), rows, np.float32), np.ones((16, WIDTH), np.float32)
    return Jitted(lambda x, w: (x @ w) @ w.T).call((x, w), {})[1]


def assert_right(call, rows):
    call.run()
    assert (call.results[0].stored().backing() == rows * WIDTH * 16).all()


def test_the_smaller_gives_its_pages_back_and_outlives_the_larger():
    small, large = called(FEW), called(MANY)
    assert small.workspace._arena.is_touched
    assert_right(small, FEW)
    assert not small.workspace._arena.is_touched
    lent = weakref.ref(large.workspace._arena)
    del large
    gc.collect()
    assert lent() is None
    assert_right(small, FEW)
    assert small.workspace._arena.is_touched


def test_threads_never_meet_in_one_arena():
    def repeat(call, rows):
        for _ in range(15):
            assert_right(call, rows)

    sizes = FEW, FEW + 128, MANY
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(repeat, list(map(called, sizes)), sizes))


def test_an_arena_that_is_never_given_back_stops_nobody():
    large = called(MANY)
    with ThreadPoolExecutor(1) as borrower:
        assert borrower.submit(large.workspace._arena.lock.try_acquire).result()
        assert_right(large, MANY)
        assert_right(large, MANY)
