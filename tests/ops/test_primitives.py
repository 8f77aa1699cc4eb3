"""Every primitive, compiled and transformed. Derivatives are checked in float64, to second order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._control.printing import Print
from einloom._selftest.samples.table import SAMPLES
from tests.support.compiled import eps
from tests.support.primitives import primitives_in, traced_primitives
from tests.support.slow import slow_but

every_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
_STEP = 1e-6


def _like(tensors, seed):
    rng = np.random.default_rng(seed)
    return tuple(el.tensor(rng.standard_normal(x.shape).astype(x.dtype)) for x in tensors)


def _flat(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in el.tree.flatten(tree)[0]])


def _tupled(f):
    return lambda *xs: (f(*xs),)


def _pushed(f, xs):
    """The JVP, as a function of the primals and the tangents."""
    return (lambda *both: el.jvp(f, both[: len(xs)], both[len(xs) :])[1]), (*xs, *_like(xs, 1))


def _pulled(f, xs):
    """The VJP, as a function of the primals and the cotangents."""
    return (lambda *both: el.vjp(f, *both[: len(xs)])[1](both[len(xs) :])), (*xs, *_like(f(*xs), 2))


def check_derivatives(f, xs):
    directions = _like(xs, 3)
    results, slopes = el.jvp(f, xs, directions)
    assert_allclose(_flat(results), _flat(f(*xs)), rtol=1e-12, atol=1e-12)
    ahead, behind = (_flat(f(*[x + sign * _STEP * d for x, d in zip(xs, directions)])) for sign in (1, -1))
    assert_allclose(_flat(slopes), (ahead - behind) / (2 * _STEP), rtol=1e-6, atol=1e-6)
    seeds = _like(results, 4)
    cotangents = el.vjp(f, *xs)[1](seeds)
    assert [(c.shape, c.dtype) for c in cotangents] == [(x.shape, x.dtype) for x in xs]
    assert_allclose(_flat(cotangents) @ _flat(directions), _flat(seeds) @ _flat(slopes), rtol=1e-10, atol=1e-10)


@every_sample
def test_first_derivatives(sample):
    check_derivatives(_tupled(sample.function), sample.draw())


@every_sample
def test_derivatives_for_one_operand_at_a_time(sample):
    xs = sample.draw()
    for i in range(len(xs)):
        check_derivatives(lambda x, i=i: (sample.function(*xs[:i], x, *xs[i + 1 :]),), (xs[i],))


@every_sample
@pytest.mark.parametrize("derive", [_pushed, _pulled])
def test_second_derivatives(sample, derive):
    check_derivatives(*derive(_tupled(sample.function), sample.draw()))


@every_sample
@pytest.mark.parametrize("derive", [lambda *same: same, _pulled], ids=["itself", "its pullback"])
def test_vmap_equals_a_loop(sample, derive):
    rows = [derive(_tupled(sample.function), sample.draw(seed)) for seed in range(3)]
    f, first = rows[0]
    for mapped in {frozenset(range(len(first))), *[frozenset([i]) for i in range(len(first))]}:
        calls = [[x if i in mapped else first[i] for i, x in enumerate(xs)] for _, xs in rows]
        arguments = [el.stack([call[i] for call in calls], -1) if i in mapped else x for i, x in enumerate(first)]
        got = el.vmap(f, tuple(-1 if i in mapped else None for i in range(len(first))))(*arguments)
        wanted = [el.stack(column) for column in zip(*[f(*call) for call in calls])]
        assert [x.shape for x in got] == [x.shape for x in wanted]
        assert_allclose(_flat(got), _flat(wanted), rtol=1e-11, atol=1e-11)


@every_sample
@pytest.mark.parametrize("dtype", slow_but(["float64", "float32", "bfloat16"], "float32"))
def test_compiled_with_its_pullback(sample, dtype):
    pull, xs = _pulled(_tupled(sample.function), sample.draw(dtype=dtype))

    def both(*xs):
        return sample.function(*xs[: len(sample.shapes)]), *pull(*xs)

    for got, wanted in zip(el.jit(both)(*xs), both(*xs), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        # Both round a 16-bit result once, from float32 values that differ by a few of their own last places.
        tolerance = (eps(dtype) if dtype == "bfloat16" else 64 * eps(dtype)) * max(np.abs(_flat(wanted)).max(), 1)
        assert_allclose(_flat(got), _flat(wanted), rtol=0, atol=tolerance)


def test_every_primitive_has_a_sample():
    sampled = set()
    for sample in SAMPLES.values():
        for derive in (_pushed, _pulled):
            f, xs = derive(_tupled(sample.function), sample.draw())
            sampled.update(primitives_in(el.trace(f, *xs)._graph))
        sampled.update(primitives_in(el.trace(sample.function, *sample.draw())._graph))
    # These have no forward mode, or need a dynamic axis or a large vocabulary; tests/transforms covers them.
    elsewhere = {"custom_vjp", "custom_vjp_tangent", "extent", "head_loss", "loss_with_slope"}
    elsewhere |= {"while_loop", Print.name}  # one has no reverse mode, and the other no result
    assert {p.name for p in traced_primitives() - sampled} == elsewhere
