"""Repeated indices and the random integers, which must give the CPU's very bits."""

import numpy as np

import einloom as el
from tests.support.compiled import assert_same_bits, whole_numbers
from tests.support.subscripts import METHODS


def test_updates_at_repeated_indices(device):
    def f(x, rows, columns, values):
        return x.at[rows, columns].set(values[:, 0]), [getattr(x.at[rows], method)(values) for method in METHODS]

    rng = np.random.default_rng(0)
    values = whole_numbers(rng, 30, 5)
    values[7, 0] = np.nan
    arguments = el.tensor(whole_numbers(rng, 4, 5)), rng.integers(-4, 4, 30), rng.integers(-5, 5, 30), values
    el.tree.map(assert_same_bits, el.jit(f, device=device)(*arguments), f(*arguments))


def test_random_integers(device):
    def f(key, step, high):
        key = el.random.fold_in(key, step)
        return el.random.randint(key, 50, -high, high), el.random.permutation(key, 70)

    arguments = el.random.key(1), 5, 3 * 2**61
    for got, wanted in zip(el.jit(f, device=device)(*arguments), f(*arguments)):
        assert got.numpy().tolist() == wanted.numpy().tolist()
