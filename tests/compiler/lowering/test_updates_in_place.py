"""An update of part of a tensor that dies with it touches only that part."""

import math

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.target import host_target
from einloom._compiler import pipeline
from einloom._compiler.lowering.kernels import InlinedKernel, SerialKernel
from einloom._compiler.lowering.steps import Loop
from tests.support.compiled import assert_close, whole_numbers

SHAPE = (4, 50, 6)
UPDATES = [
    "x.at[:, i].set(row)",
    "x.at[:, i].add(row)",
    "x.at[:, 3].set(row)",
    "x.at[1:, -1, ::2].add(row[1:, :3])",
    "x.at[2, i, 1:].max(row[0, 1:])",
    "x.at[el.arange(4), i + el.arange(4)].set(row)",
    "x.at[:, i].set(2 * x[:, i - 1] + row)",
    "x.at[:, 0].set(x[:, 1])",
    "x.at[:, i].set(x[:, i + 1]).at[:, i + 1].set(x[:, i])",
    "x.at[:, 0].set(x[:, 1]).at[:, 1].set(x[:, 0])",
    "x.at[:, 1:9].set(x[:, :8] + x[:, 2:10] - x[:, 1:9])",
    "el.cond(i > 7, lambda x, row: x.at[:, 3].set(row), lambda x, row: x, x, row)",
]


def largest_loop(work):
    if isinstance(work, Loop):
        return max((largest_loop(step.work) for step in work.steps), default=0)
    if isinstance(work, SerialKernel):
        return max(map(largest_loop, work.body), default=0)
    return largest_loop(work.kernel) if isinstance(work, InlinedKernel) else math.prod((*work.kept, *work.reduced))


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("looped", [False, True], ids=["donated", "in a scan"])
def test_no_kernel_runs_over_the_whole_tensor(update, looped):
    def once(x, i, row):
        return eval(update, {"el": el, "x": x, "i": i, "row": row})

    def f(x, i, row):
        return el.scan(lambda x, k: (once(x, i + k, row), None), x, el.arange(3))[0] if looped else once(x, i, row)

    rng = np.random.default_rng(0)
    x, i, row = el.tensor(whole_numbers(rng, *SHAPE)), el.tensor(7), el.tensor(whole_numbers(rng, 4, 6))
    fused = pipeline.fuse(pipeline.optimise(el.trace(f, x, i, row)._graph), host_target().panel_width)
    steps = pipeline.plan(fused, [None] * len(fused.inputs), [0]).steps
    assert max(largest_loop(step.work) for step in steps) < math.prod(SHAPE) / 4
    assert_close(el.jit(f, donate_argnums=0)(el.tensor(x), i, row), f(x, i, row))


def test_a_view_that_is_joined_to_others_before_or_after_the_update():
    def f(x, row):
        before = el.concat([row, x[:, 1]])
        updated = x.at[:, 1].set(row)
        return before, updated, el.concat([row, x[:, 1], updated[:, 1]])

    rng = np.random.default_rng(0)
    x, row = el.tensor(whole_numbers(rng, *SHAPE)), el.tensor(whole_numbers(rng, 4, 6))
    el.tree.map(assert_close, el.jit(f, donate_argnums=0)(el.tensor(x), row), f(x, row))
