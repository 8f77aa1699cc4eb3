"""float32 matmul against NumPy's BLAS."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import einloom as el
from benchmarks.harness import Comparison, interleave, rate, seconds

_REPEATS = 10


def compare() -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    for m, k, n in ((1024, 1024, 1024), (512, 576, 1536)):
        yield _product(rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32))


def _product(a: np.ndarray, b: np.ndarray) -> Comparison:
    product = el.jit(lambda a, b: a @ b)
    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-3)
    timings = interleave(
        lambda: min(seconds(lambda: product(a, b)) for _ in range(_REPEATS)),
        lambda: min(seconds(lambda: a @ b) for _ in range(_REPEATS)),
        rounds=7,
    )
    work = f"matmul {len(a)} × {len(b)} × {b.shape[1]}"
    return Comparison(work, "NumPy", *timings, rate(2e-9 * a.size * b.shape[1], "GFLOP/s"), goal=0.95)
