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
from benchmarks.research_programs import CASES, Case, Library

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
    top_k=jax.lax.top_k,
    conv2d=_jax_conv2d,
    max_pool2d=_jax_max_pool2d,
    update=jax.lax.dynamic_update_slice_in_dim,
    attention=_jax_attention,
)


def calls(case: Case) -> tuple[Callable[[], object], Callable[[], object]]:
    """Ours and theirs, which have been compiled and agree."""
    arguments = case.arguments()
    ours = partial(el.jit(partial(case.function, EINLOOM)), *jax.tree.map(el.tensor, arguments))
    theirs = partial(jax.jit(partial(case.function, JAX)), *jax.tree.map(jnp.array, arguments))
    for a, b in zip(el.tree.flatten(ours())[0], jax.tree.leaves(theirs()), strict=True):
        assert np.linalg.norm(a.numpy() - b) <= 1e-3 * np.linalg.norm(b), f"the two disagree on {case.work}"
    return ours, lambda: jax.block_until_ready(theirs())


def _typical_seconds(call: Callable[[], object]) -> float:
    times = [seconds(call)]
    while sum(times) < _SECONDS_PER_ROUND:
        times.append(seconds(call))
    return statistics.median(times)


def compare() -> Iterator[Comparison | str]:
    ratios = []
    for case in CASES:
        ours, theirs = interleave(*[partial(_typical_seconds, call) for call in calls(case)], rounds=7)
        ratios.append(statistics.median(b / a for a, b in zip(ours, theirs)))
        yield Comparison(case.work, "JAX", ours, theirs, milliseconds, 1)
    mean = statistics.geometric_mean(ratios)
    yield f"| the geometric mean of these | | | {mean:.2f}× | 2×{' (short)' * (mean < 2)} | |"
