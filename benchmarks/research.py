"""A researcher's programs under `el.jit` and under `jax.jit`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import einloom as el
from benchmarks.harness import Comparison, interleave, milliseconds, seconds
from benchmarks.research_programs import CASES, Case, Library, alibi

_SECONDS_PER_ROUND = 0.1  # a short program is repeated for this long


def _jax_conv2d(x, weight, stride, padding):
    layouts = "NHWC", "OIHW", "NHWC"
    return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=layouts)


def _jax_max_pool2d(x, size, stride):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, size, size, 1), (1, stride, stride, 1), "VALID")


def _jax_attention(*operands):
    return jax.nn.dot_product_attention(*[x.swapaxes(1, 2) for x in operands], is_causal=True).swapaxes(1, 2)


EINLOOM = Library(
    xp=el,
    nn=el.nn,
    grad=el.grad,
    jvp=el.jvp,
    jacrev=el.jacrev,
    vmap=el.vmap,
    scan=el.scan,
    map_trees=el.tree.map,
    top_k=el.top_k,
    conv2d=lambda x, weight, stride, padding: el.nn.conv2d(x, weight, None, stride, padding),
    max_pool2d=el.nn.max_pool2d,
    update=el.dynamic_update,
    attention=partial(el.nn.attention, causal=True),
)
JAX = Library(
    xp=jnp,
    nn=jax.nn,
    grad=jax.grad,
    jvp=jax.jvp,
    jacrev=jax.jacrev,
    vmap=jax.vmap,
    scan=jax.lax.scan,
    map_trees=jax.tree.map,
    top_k=jax.lax.top_k,
    conv2d=_jax_conv2d,
    max_pool2d=_jax_max_pool2d,
    update=jax.lax.dynamic_update_slice_in_dim,
    attention=_jax_attention,
)


def calls(case: Case, own_way: Callable | None = None) -> tuple[Callable[[], object], Callable[[], object]]:
    """Ours and theirs, which have been compiled and agree. `own_way` is another program for our side."""
    arguments = case.arguments()
    ours = partial(el.jit(own_way or partial(case.function, EINLOOM)), *jax.tree.map(el.tensor, arguments))
    theirs = partial(jax.jit(partial(case.function, JAX)), *jax.tree.map(jnp.array, arguments))
    for a, b in zip(el.tree.flatten(ours())[0], jax.tree.leaves(theirs()), strict=True):
        assert np.linalg.norm(a.numpy() - b) <= 1e-3 * np.linalg.norm(b), f"the two disagree on {case.work}"
    return ours, lambda: jax.block_until_ready(theirs())


def _alibi_as_a_score_function(*operands):
    def score(s, at):
        return s - 0.5 ** (1 + at.head) * (at.query - at.key)

    def loss(q, k, v):
        return (el.nn.attention(q, k, v, causal=True, window=128, score=score) ** 2).mean()

    return el.grad(loss, (0, 1, 2))(*operands)


def _typical_seconds(call: Callable[[], object]) -> float:
    times = [seconds(call)]
    while sum(times) < _SECONDS_PER_ROUND:
        times.append(seconds(call))
    return statistics.median(times)


def _timings(case: Case, own_way: Callable | None = None) -> tuple[list[float], list[float]]:
    return interleave(*[partial(_typical_seconds, call) for call in calls(case, own_way)], rounds=11)


def compare() -> Iterator[Comparison | str]:
    ratios = []
    for case in CASES:
        ours, theirs = _timings(case)
        ratios.append(statistics.median(b / a for a, b in zip(ours, theirs)))
        yield Comparison(case.work, "JAX", ours, theirs, milliseconds, 1)
    mean = statistics.geometric_mean(ratios)
    yield f"| the geometric mean of these | | | {mean:.2f}× | 2×{' (short)' * (mean < 2)} | |"
    formula = next(case for case in CASES if case.function is alibi)
    timings = _timings(formula, _alibi_as_a_score_function)
    yield Comparison("the ALiBi gradient with a score function", "JAX's formula", *timings, milliseconds, None)
