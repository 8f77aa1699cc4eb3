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


@pytest.mark.parametrize("threads", [1, 3])
def test_touching_ahead_never_erases_what_was_handed_out(threads, monkeypatch):
    monkeypatch.setattr(pages, "_AHEAD_PER_THREAD", 1 << 20)
    sizes = [5, (7 << 20) + 1, 100, 9 << 20, 4096, 3 << 20]
    memory, pieces = pages.PackingMemory(sum(sizes) + 64 * len(sizes)), []
    for number, size in enumerate(sizes, 1):
        pieces.append(memory.take(size, threads))
        pieces[-1][:] = number
        assert memory.touched >= sum(sizes[:number])
    assert [(len(piece), piece.min(), piece.max()) for piece in pieces] == [(s, n, n) for n, s in enumerate(sizes, 1)]
