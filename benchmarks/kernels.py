"""Single operations, and the cost of a call, against PyTorch and JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np
import torch

import einloom as el
from benchmarks import limits
from benchmarks.harness import Comparison, interleave, milliseconds, seconds

_RNG = np.random.default_rng(0)


def _pair(ours: Callable[[], object], theirs: Callable[[], object], calls: int) -> tuple[list[float], list[float]]:
    def each(function: Callable[[], object]) -> Callable[[], float]:
        def many() -> None:
            for _ in range(calls):
                function()

        return lambda: seconds(many) / calls

    return interleave(each(ours), each(theirs), rounds=9)


def _microseconds(elapsed: float) -> str:
    return f"{elapsed * 1e6:,.1f} µs"


def _attention() -> Comparison:
    arrays = _RNG.standard_normal((3, 1, 12, 1024, 64), np.float32)
    attend, tensors = el.jit(lambda *qkv: el.nn.attention(*qkv, causal=True)), list(map(el.tensor, arrays))

    def theirs() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*torch.from_numpy(arrays), is_causal=True)

    np.testing.assert_allclose(attend(*tensors), theirs(), atol=1e-4)
    timings = _pair(lambda: attend(*tensors), theirs, calls=10)
    limit = limits.computing(4 * arrays[0].size * 1024 / 2)
    return Comparison("causal attention, 12 × 1024 × 64", "PyTorch", *timings, milliseconds, 2, limit)


def _against_jax(work: str, function: Callable, shapes: list[tuple[int, ...]], calls: int, goal: float) -> Comparison:
    arrays = [_RNG.standard_normal(shape, np.float32) for shape in shapes]
    ours, theirs = el.jit(function), jax.jit(function)
    tensors, placed = list(map(el.tensor, arrays)), list(map(jax.device_put, arrays))
    np.testing.assert_allclose(ours(*tensors), theirs(*placed), atol=1e-4)
    timings = _pair(lambda: ours(*tensors), lambda: theirs(*placed).block_until_ready(), calls)
    return Comparison(work, "JAX", *timings, _microseconds, goal)


def _bound_call() -> Comparison:
    x = np.ones(8, np.float32)
    bound, theirs, placed = el.compile(el.trace(_tiny, x)).bind(x), jax.jit(_tiny), jax.device_put(x)
    bound.run()
    np.testing.assert_allclose(bound.outputs[0], theirs(placed))
    timings = _pair(bound.run, lambda: theirs(placed).block_until_ready(), calls=5000)
    return Comparison("a tiny function through `bound.run`", "JAX", *timings, _microseconds, goal=3)


def _tiny(x):
    return x * 2 + 1


def compare() -> Iterator[Comparison]:
    yield _attention()
    row = _against_jax("[8,1,64,64] @ [1,12,64,64]", lambda a, b: a @ b, [(8, 1, 64, 64), (1, 12, 64, 64)], 200, 1.2)
    yield replace(row, limit=limits.computing(2 * 8 * 12 * 64**3))
    yield _against_jax("a tiny function through `jit`", _tiny, [(8,)], 5000, 0.7)
    yield _bound_call()
