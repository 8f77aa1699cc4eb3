import threading

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu import pages
from einloom._tensor.borrowing import adopt
from tests.support.compiled import assert_close, whole_numbers

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("outputs", "fits"), [(4096, True), (65, False)], ids=["fits", "too much padding"])
def test_a_mapped_weight_is_packed_into_the_memory_made_ready_for_it(outputs, fits, monkeypatch):
    regions, allocate = [], pages.allocate_region
    monkeypatch.setattr(pages, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(pages, "allocate_region", lambda *asked: regions.append(allocate(*asked)) or regions[-1])
    x, w = whole_numbers(RNG, 2, 1024), whole_numbers(RNG, 1024, outputs)
    weight = adopt(w.copy(), None, release=lambda: None)
    assert_close(el.jit(el.matmul)(x, weight), x @ w)
    assert np.shares_memory(weight._value.stored().backing(), regions[0]) == fits


def test_nothing_is_left_running_after_an_error(monkeypatch):
    monkeypatch.setattr(pages, "_FEWEST_BYTES", 1)
    weight, threads = adopt(np.zeros((4096, 4096), np.float32), None, release=lambda: None), set(threading.enumerate())
    with pytest.raises(el.ShapeError):
        el.jit(el.matmul)(np.ones((2, 3)), weight)
    assert set(threading.enumerate()) <= threads
