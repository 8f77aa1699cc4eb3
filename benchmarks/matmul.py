"""float32 matmul against NumPy's BLAS and XLA."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import jax
import numpy as np

import einloom as el
from benchmarks import limits
from benchmarks.harness import Comparison, interleave, rate, seconds

_REPEATS = 10


def compare() -> Iterator[Comparison]:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    in_xla, placed = jax.jit(lambda a, b: a @ b), jax.device_put((a, b))
    yield _against("OpenBLAS", lambda: a @ b, a, b)
    yield _against("XLA", lambda: in_xla(*placed).block_until_ready(), a, b)


def _against(peer: str, theirs: Callable[[], object], a: np.ndarray, b: np.ndarray) -> Comparison:
    product, operations = el.jit(lambda a, b: a @ b), 2 * a.size * b.shape[1]
    np.testing.assert_allclose(product(a, b), theirs(), atol=1e-3)
    timings = interleave(
        lambda: min(seconds(lambda: product(a, b)) for _ in range(_REPEATS)),
        lambda: min(seconds(theirs) for _ in range(_REPEATS)),
        rounds=9,
    )
    show = rate(operations / 1e9, "GFLOP/s")
    return Comparison(f"matmul {len(a)}³", peer, *timings, show, 0.95, limits.computing(operations))
