"""The kernels of the gated delta rule and of the short convolution."""

import numpy as np
import pytest

import einloom as el
from einloom._control.slot_recurrences import DeltaRuleInSlots, ShortConvInSlots
from einloom._engine.slots import LayerSlots
from einloom._ir.builder import emit
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED
from einloom.nn import gated_delta_rule
from tests.support.compiled import Checked, assert_close, assert_same_bits, whole_numbers
from tests.support.recurrences import (
    DYNAMIC,
    LOADS,
    SAVES,
    STATE,
    convolved_in_slots,
    delta_operands,
    delta_rule_in_slots,
    named,
    plain_delta_rule,
    plain_short_conv,
    some_slots,
)

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(16, 64, "float32"), (5, 43, "float32"), (3, 37, "float64")])
def test_the_delta_rule_over_whole_sequences(dim, value_dim, dtype):
    f = el.jit(gated_delta_rule, dynamic={"seq": 1 << 18})
    for tokens in (1, 2, 70):
        operands = delta_operands(RNG, tokens, 3, 2, dim, value_dim, dtype=dtype)
        assert_close(f(*named(*operands)), plain_delta_rule(*operands).astype(dtype), 16 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(16, 64, "float32"), (11, 37, "float64")])
def test_the_gradient_of_the_delta_rule(dim, value_dim, dtype):
    def gradients(*operands):
        return el.vjp(gated_delta_rule, *operands)[1](el.cos(operands[2]))

    f = Checked(gradients, 128 * np.finfo(dtype).eps, dynamic={"seq": 1 << 18})
    for tokens in (1, 16, 50):
        f(*named(*delta_operands(RNG, tokens, 3, 2, dim, value_dim, dtype=dtype)))


@pytest.mark.parametrize(("dim", "value_dim"), [(16, 64), (5, 43)])
def test_the_delta_rule_in_slots(dim, value_dim):
    operands = named(*delta_operands(RNG, 10, 3, 2, dim, value_dim))
    Checked(delta_rule_in_slots, 4e-6, dynamic=DYNAMIC)(
        some_slots(RNG, STATE, 3, 2, dim, value_dim), LOADS, SAVES, *operands
    )


@pytest.mark.parametrize(
    ("taps", "dim", "order", "dtype"),
    [(4, 192, (0, 1, 2), "bfloat16"), (3, 181, (2, 0, 1), "float32"), (2, 1, (1, 2, 0), "float16")],
)
def test_the_convolution_in_slots(taps, dim, order, dtype):
    x, names = el.tensor(whole_numbers(RNG, 10, 3, dim), ("seq", "heads", "dim")), np.array(["heads", "dim", "tap"])
    weight = el.tensor(whole_numbers(RNG, 3, dim, taps, dtype=dtype).transpose(order), names[list(order)].tolist())
    slots = some_slots(RNG, ("slot", "past", "heads", "dim"), taps - 1, 3, dim)
    Checked(convolved_in_slots, dynamic=DYNAMIC)(slots, LOADS, SAVES, x, weight)


def _in_random_steps(step, slots, operands, rng):
    """The outputs and the last state, with another sequence beside it, and with tokens that are taken back."""
    tokens, outputs, done, slot = len(operands[0]), [], 0, FRESH
    while done < tokens:
        count = min(rng.choice([1, 1, 2, 7, 20]), tokens - done)
        kept, others = rng.integers(1, count + 1), rng.integers(tokens, size=rng.integers(3))
        loads, saves = np.full(len(others) + count, GOES_ON), np.full(len(others) + count, UNSAVED)
        loads[0] = FRESH
        loads[len(others)] = slot
        slot = saves[len(others) + kept - 1] = rng.integers(2)
        chosen = np.concatenate([others, np.arange(done, done + count)])
        output, slots = step(slots, el.tensor(loads, "seq"), el.tensor(saves, "seq"), *(x[chosen] for x in operands))
        outputs.append(output.numpy()[len(others) :][:kept])
        done += kept
    return np.concatenate(outputs), slots.store.numpy()[slot]


def _check_any_cuts(step, store, names, operands, wanted):
    def run(seed):
        return _in_random_steps(step, LayerSlots(el.tensor(store, names)), operands, np.random.default_rng(seed))

    first = run(0)
    assert_close(first[0], wanted.astype(np.float32), 2e-6)
    for seed in range(1, 5):
        for got, before in zip(run(seed), first):
            assert_same_bits(got, before)


@pytest.mark.parametrize("strength", [0.2, 60])
def test_no_cut_changes_a_bit_of_the_delta_rule(strength):
    f = el.jit(delta_rule_in_slots, dynamic=DYNAMIC, donate_argnums=0)
    operands, store = delta_operands(RNG, 40, 3, 2, 16, 64, strength), np.full((2, 3, 2, 16, 64), np.nan, np.float32)
    _check_any_cuts(lambda *a: f(*a[:3], *named(*a[3:])), store, STATE, operands, plain_delta_rule(*operands))


def test_no_cut_changes_a_bit_of_the_convolution():
    def step(slots, loads, saves, x):
        return f(slots, loads, saves, el.tensor(x, ("seq", "channels")), el.tensor(weight, ("channels", "tap")))

    f = el.jit(convolved_in_slots, dynamic=DYNAMIC, donate_argnums=0)
    x, weight = RNG.standard_normal((40, 300), np.float32), RNG.standard_normal((300, 4), np.float32) / 2
    store = np.full((2, 3, 300), np.nan, np.float32)
    _check_any_cuts(step, store, ("slot", "past", "channels"), [x], plain_short_conv(x, weight))


@pytest.mark.parametrize("primitive", [DeltaRuleInSlots(), ShortConvInSlots()], ids=repr)
def test_indices_that_nobody_checked_stay_inside_the_store(primitive):
    f = el.jit(lambda *xs: [el.Tensor(result) for result in emit(primitive, *(x._value for x in xs))])
    if isinstance(primitive, ShortConvInSlots):
        store, operands = whole_numbers(RNG, 3, 2, 9), [whole_numbers(RNG, 3, 9), whole_numbers(RNG, 4, 9)]
    else:
        q, k, *rest = delta_operands(RNG, 4)
        store, operands = whole_numbers(RNG, 3, 2, 1, 8, 8), [q[:, :, None], k[:, :, None], *rest]
    got = f(store, np.array([GOES_ON, -(2**63), 2**63 - 1, GOES_ON]), np.array([-7, -(2**63), 3, 2**40]), *operands)
    wanted = f(store, np.array([FRESH, FRESH, 2, GOES_ON]), np.array([UNSAVED, UNSAVED, 2, 2]), *operands)
    for pair in zip(got, wanted):
        assert_same_bits(*pair)
