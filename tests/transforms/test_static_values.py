"""Static values that Python calls equal get a program each, unless they really are the same."""

from collections import namedtuple
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import ml_dtypes
import numpy as np
import pytest

import einloom as el
from tests.support.compiled import assert_same_bits

Pair = namedtuple("Pair", "label scale")


@dataclass(frozen=True)
class Config:
    scale: object
    notes: list = field(default_factory=list, compare=False)


@dataclass(frozen=True, slots=True)
class SlimConfig:
    scale: object


@dataclass
class Layer:
    scale: object = field(metadata={"static": True})


class Comparable:
    __slots__ = ()

    def __eq__(self, other):
        return self.scale == other.scale

    def __hash__(self):
        return 0


class WithDict(Comparable):
    def __init__(self, scale):
        self.scale, self.itself, self.uses = scale, self, 1

    @cached_property
    def cached_scale(self):
        return self.scale


class WithSlots(Comparable):
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def first(items):
    return next(iter(items))


# How each holds a number, and how it is read back.
STATIC_ARGUMENTS = {
    "bare": (lambda n: n, lambda held: held),
    "tuple": (lambda n: ("a", (n,)), lambda held: held[1][0]),
    "named tuple": (lambda n: Pair("a", n), lambda held: held.scale),
    "frozenset": (lambda n: frozenset({n}), first),
    "dataclass": (Config, lambda held: held.scale),
    "dataclass with slots": (SlimConfig, lambda held: held.scale),
    "object": (WithDict, lambda held: held.cached_scale),
    "object with slots": (WithSlots, lambda held: held.scale),
    "list in an object": (lambda n: WithDict([n]), lambda held: held.scale[0]),
    "dict in an object": (lambda n: WithDict({"a": n}), lambda held: held.scale["a"]),
    "key in an object": (lambda n: WithDict({n: "a"}), lambda held: first(held.scale)),
    "nested": (lambda n: (Config(frozenset({Pair("a", n)})),), lambda held: first(held[0].scale).scale),
}
TREES = {
    "key": (lambda n: {n: 1}, first),
    "tuple as a key": (lambda n: [{"a": {("b", n): 1}}], lambda held: first(held[0]["a"])[1]),
    "static field": (Layer, lambda held: held.scale),
    "dataclass as a static field": (lambda n: {"a": Layer(Config(n))}, lambda held: held["a"].scale.scale),
}
ONES = [1, 1.0, True, np.int32(1), np.int64(1), np.float32(1), np.float64(1), np.True_]
ZEROS = [0.0, -0.0, 0, np.float32(0), np.float32(-0.0), ml_dtypes.bfloat16(0), ml_dtypes.bfloat16(-0.0)]


def assert_one_program_each(hold, read, **options):
    compiled = el.jit(lambda held: el.tensor(read(held)), **options)
    numbers = [*ONES, *ZEROS]
    holders, before = list(map(hold, numbers)), el.stats().traces
    for held, number in zip([*holders, *holders, *map(hold, numbers)], numbers * 3):
        assert_same_bits(compiled(held), el.tensor(number), repr(number))
    assert el.stats().traces - before == len(numbers)


@pytest.mark.parametrize("holder", STATIC_ARGUMENTS)
def test_a_number_in_a_static_argument(holder):
    assert_one_program_each(*STATIC_ARGUMENTS[holder], static_argnums=0)


@pytest.mark.parametrize("holder", TREES)
def test_a_number_in_the_structure_of_a_tree(holder):
    assert_one_program_each(*TREES[holder])


def test_an_integer_scale_does_not_make_a_float_one_overflow():
    f, x = el.jit(lambda x, config: x * config.scale, static_argnums=1), el.tensor([2**30], dtype="int32")
    assert [f(x, Config(scale)).item() for scale in (4, 4.0)] == [0, 2.0**32]


def test_keys_come_back_as_they_were_given_also_by_keyword():
    f = el.jit(lambda table: table)
    assert [type(first(f(table={key: 1.0}))) for key in ONES] == list(map(type, ONES))


@pytest.mark.parametrize(
    "values",
    [
        (frozenset({1, 2.0}), frozenset({1.0, 2})),
        ((1, 2), Pair(1, 2)),
        (Config((1, 2)), Config(Pair(1, 2))),
        (Config(0.5), Config(Fraction(1, 2))),
        (Config(0j), Config(-0j)),
        (range(0, 1, 2), range(0, 1, 3)),
        (Config("float32"), Config(np.str_("float32"))),
    ],
    ids=repr,
)
def test_the_function_sees_each_of_two_equal_values(values):
    seen = []
    f = el.jit(lambda held: seen.append(repr(held)), static_argnums=0)
    for held in values * 2:
        f(held)
    assert values[0] == values[1] and seen == list(map(repr, values))


def test_dicts_in_another_order_are_matched_by_key():
    f = el.jit(lambda held: el.tensor(held.scale["a"]), static_argnums=0)
    assert [f(WithDict(scale)).dtype for scale in ({"a": 1, "b": 2.0}, {"b": 2, "a": 1.0})] == ["int64", "float32"]


def test_what_equality_leaves_out_needs_no_new_program():
    f, config, counting = el.jit(lambda *held: 0, static_argnums=(0, 1, 2)), Config(2), WithDict(2)
    before = el.stats().traces
    for _ in range(3):
        f(config, counting, (float("nan"), np.float32("nan")))
        config.notes.append(1.5)
        counting.uses += 1
        counting.log = [*getattr(counting, "log", []), 1.5]
    assert el.stats().traces == before + 1


@pytest.mark.parametrize("held", [[1], ([1],), Config([1]), Layer(1), np.ones(2)], ids=repr)
def test_a_static_argument_must_be_hashable(held):
    with pytest.raises(el.Error, match="must be hashable"):
        el.jit(lambda held: 0, static_argnums=0)(held)


def test_common_subexpressions_keep_equal_constants_apart():
    def f(x):
        return [x * number for number in (*ONES, *ZEROS)]

    x = el.tensor([3], dtype="int32")
    el.tree.map(assert_same_bits, el.jit(f)(x), f(x))
