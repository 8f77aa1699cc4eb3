"""Results that are put together from parts."""

import numpy as np

import einloom as el
from tests.compiler.lowering.test_plans import arena_bytes, steps
from tests.support.compiled import Checked, check, whole_numbers


def test_parts_of_parts_are_copied_once():
    def f(x):
        return el.pad(el.concat([el.concat([x, -x], 1), el.pad(x, ((0, 0), (3, 27)))], 0), ((1, 2), (0, 4)))

    check(f, whole_numbers(np.random.default_rng(0), 20, 30))
    assert arena_bytes(f, (20, 30)) == 0


def test_a_part_with_other_readers_is_made_too():
    def f(x):
        padded = el.pad(x, ((1, 0), (0, 2)))
        return el.concat([padded, padded], 1), padded + padded, padded + 1, el.pad(x, ((0, 1), (2, 0))) + padded

    check(f, whole_numbers(np.random.default_rng(0), 4, 5))


def test_the_gradient_of_many_slices_fills_one_tensor():
    f = el.grad(lambda x: sum((x[row] * x[row + 1]).sum() for row in range(19)))
    check(f, whole_numbers(np.random.default_rng(0), 20, 500))
    assert arena_bytes(f, (20, 500)) < 4 * 20 * 500


def test_slices_of_a_dynamic_axis_may_be_empty():
    def loss(x):
        x = x.unnamed()
        return (x[2:] * x[:-2]).sum() + (x[:3] ** 2).sum() + x[-1].sum() + x[1:, 1:].sum()

    compiled = Checked(el.grad(loss), dynamic={"seq": 9})
    for length in (1, 2, 3, 9):
        compiled(el.tensor(whole_numbers(np.random.default_rng(0), length, 4), ("seq", "dim")))


def test_a_strided_pad_that_leaves_no_zeros_still_waits_for_them():
    def f(x, w, cotangent):
        return el.vjp(lambda x: el.nn.conv1d(x, w, stride=2, groups=8), x)[1](cotangent)

    shapes = (5, 1, 8), (8, 1, 1), (5, 1, 8)
    check(f, *[whole_numbers(np.random.default_rng(0), *shape) for shape in shapes])
    in_wave = set()
    for step in steps(f, *shapes):
        in_wave = set() if step.waits else in_wave
        assert in_wave.isdisjoint(step.writes)
        in_wave.update(step.writes)
