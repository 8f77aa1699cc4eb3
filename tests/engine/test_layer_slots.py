"""Recurrent states in slots: in place, sharded, on any number of threads, and with bad indices."""

import numpy as np
import pytest

import einloom as el
from einloom._compiler import pipeline
from einloom._compiler.lowering.legalize import has_cpu_kernel
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED
from einloom._transforms.pieces import addresses_of
from tests.support.compiled import assert_close, assert_same_bits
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


def _layer(windows, states, loads, saves, weight, q, k, v, log_decay, beta):
    v, windows = convolved_in_slots(windows, loads, saves, v, weight)
    outputs, states = delta_rule_in_slots(states, loads, saves, q, k, v, log_decay, beta)
    return outputs, windows, states


def _arguments(taps=4, width=32):
    rng = np.random.default_rng(0)
    windows = some_slots(rng, ("slot", "past", "key_heads", "group", "value_dim"), taps - 1, 5, 2, width)
    weight = el.tensor(rng.random((5, 2, width, taps), np.float32), ("key_heads", "group", "value_dim", "tap"))
    operands = named(*delta_operands(rng, 10, 5, 2, width, width))
    return [windows, some_slots(rng, STATE, 5, 2, width, width), LOADS, SAVES, weight, *operands]


def _leaves(tree):
    return el.tree.flatten(tree)[0]


@pytest.mark.parametrize("shard", [None, {"key_heads": 2}], ids=str)
def test_donated_stores_are_updated_where_they_lie(shard):
    f, rest = el.jit(_layer, dynamic=DYNAMIC, donate_argnums=(0, 1), shard=shard), _arguments()[2:]
    _, *slots = f(*_arguments())
    before = [addresses_of(own.store) for own in slots]
    _, *slots = f(*slots, *rest)
    assert [addresses_of(own.store) for own in slots] == before
    assert [len(parts) for parts in before] == [2 if shard else 1] * 2


def test_a_store_is_never_copied_unless_it_is_kept():
    def kernels(donated):
        fused = pipeline.fuse(pipeline.optimise(el.trace(_layer, *_arguments())._graph, has_cpu_kernel), None)
        return pipeline.plan(fused, [None] * len(fused.inputs), donated).steps

    assert [sum(step.only_copies for step in kernels(donated)) for donated in ((0, 1), ())] == [0, 2]


def test_neither_threads_nor_shards_change_a_bit(monkeypatch):
    def run(threads, shard=None):
        monkeypatch.setenv("EINLOOM_THREADS", str(threads))
        return _leaves(el.jit(lambda *xs: _layer(*xs), dynamic=DYNAMIC, shard=shard)(*_arguments(width=96)))

    wanted = run(1)
    for got in (run(3), run(2, {"key_heads": 3})):
        for pair in zip(got, wanted, strict=True):
            assert_same_bits(*pair)


def test_one_tap_needs_no_state():
    windows, _, loads, saves, weight, _, _, v, *_ = _arguments(taps=1)
    got, after = el.jit(convolved_in_slots)(windows, loads, saves, v, weight)
    assert_close(got, v.numpy() * weight.numpy()[..., 0])
    assert after.store.shape == windows.store.shape


@pytest.mark.parametrize(
    ("load", "save", "message"),
    [
        (7, UNSAVED, "7 .* slot to load"),
        (-3, UNSAVED, "-3 .* slot to load"),
        (FRESH, 7, "7 .* slot to save"),
        (FRESH, GOES_ON, "-2 .* slot to save"),
    ],
)
def test_a_slot_outside_the_store_is_an_error(load, save, message):
    arguments = _arguments()
    arguments[2:4] = [el.tensor(np.full(10, index), "seq") for index in (load, save)]
    with pytest.raises(IndexError, match=message):
        el.jit(_layer, dynamic=DYNAMIC)(*arguments)
