"""Seeded chains of views of a quantised weight, then a product: eager, compiled and sharded all agree."""

import math
from random import Random

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import assert_close, assert_same_bits
from tests.support.quantised import format_of


def random_view(random, w, number):
    name = random.choice(w.names)
    size, kind = w.sizes[name], random.choice(["transpose", "slice", "slice", "index", "split", "merge"])
    if kind == "slice":
        unit = random.choice([unit for unit in (1, 2, 16, 32) if unit <= size])
        start = random.randrange(size // unit) * unit
        window = slice(start, start + random.randint(1, (size - start) // unit) * unit, random.choice([1, 1, 1, 2]))
        return lambda w: w[{name: window}]
    if kind == "index" and w.ndim > 1:
        index = random.randrange(size)
        return lambda w: w[{name: index}]
    if kind == "split":
        outer = random.choice([part for part in range(1, size + 1) if size % part == 0])
        return lambda w: w.split_axis(name, **{f"outer{number}": outer, f"inner{number}": size // outer})
    if kind == "merge" and w.ndim > 1:
        pair = random.sample(w.names, 2)
        return lambda w: w.merge_axes(pair, f"merged{number}")
    order = random.sample(w.names, w.ndim)
    return lambda w: w.transpose(*order)


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_views(seed):
    random, rng = Random(seed), np.random.default_rng(seed)
    sizes = dict(random.sample([("a", 3), ("b", 38), ("heads", 4), ("dim", 64)], 4))
    plain = el.tensor(rng.standard_normal(tuple(sizes.values()), np.float32), tuple(sizes))
    weight = el.quantize(plain, *random.choice([("q4_k", ("heads", "dim")), ("q5_1", "dim"), ("q8_0", ("dim", "a"))]))

    views, view, floats = [], weight, weight + 0
    for number in range(random.randrange(5)):
        views.append(random_view(random, view, number))
        view, floats = views[-1](view), views[-1](floats)
    assert_same_bits(view, floats)

    in_blocks = format_of(view) and random.random() < 0.8
    summed = (
        [view.names[axis] for axis in view._value.type._encoding.axes] if in_blocks else [random.choice(view.names)]
    )
    shared = [name for name in view.names if name not in summed and random.random() < 0.2]
    names = random.sample(["m", *summed, *shared], 1 + len(summed) + len(shared))
    rows = random.choice([1, 5, 31])
    x = el.tensor(rng.standard_normal([view.sizes.get(name, rows) for name in names], np.float32), names)

    def f(x, w):
        for step in views:
            w = step(w)
        return el.contract(x, w, summed) if seed % 2 else el.contract(w, x, summed), w

    wanted, _ = f(x, weight)
    # A hundred times less than rounding the rows, or not, would change.
    tolerance = 2e-5 * math.sqrt(math.prod(view.sizes[name] for name in summed))
    for compiled in (el.jit(f), el.jit(f, shard={random.choice(weight.names): random.choice([2, 3])})):
        got, viewed = compiled(x, weight)
        assert_close(got, wanted, tolerance)
        assert_same_bits(viewed, floats)
