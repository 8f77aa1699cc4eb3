"""The recurrences in slots on each device, against the reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.recurrences import (
    DYNAMIC,
    LOADS,
    SAVES,
    STATE,
    convolved_in_slots,
    delta_operands,
    delta_rule_in_slots,
    named,
    some_slots,
)

RNG = np.random.default_rng(0)


def check(device, f, *arguments):
    got = el.jit(f, dynamic=DYNAMIC, device=device)(*arguments)
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, rtol=1e-5), got, f(*arguments))


@pytest.mark.parametrize(("dim", "value_dim"), [(5, 11), (130, 64)])
def test_the_delta_rule(device, dim, value_dim):
    operands = named(*delta_operands(RNG, 10, 2, 2, dim, value_dim))
    check(device, delta_rule_in_slots, some_slots(RNG, STATE, 2, 2, dim, value_dim), LOADS, SAVES, *operands)


@pytest.mark.parametrize("taps", [2, 4])
def test_the_short_convolution(device, taps):
    slots = some_slots(RNG, ("slot", "past", "channel"), taps - 1, 70)
    x = el.tensor(RNG.standard_normal((10, 70), np.float32), ("seq", "channel"))
    weight = el.tensor(RNG.standard_normal((70, taps), np.float32), ("channel", "tap"))
    check(device, convolved_in_slots, slots, LOADS, SAVES, x, weight)
