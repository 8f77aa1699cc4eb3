"""Memory bandwidth and the speed of products.

Each measurement grows until a run is long enough to time, so a slow device takes no longer than a fast one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._selftest.products import product
from einloom._selftest.samples.blocks import in_blocks, random_rows
from einloom._storage.block_table import FORMATS
from einloom._tensor.borrowing import adopt

_DEPTH = 4096  # of an 8B model's matrices
_FORMAT = "q4_k"
_DISTINCT_ROWS = 16  # repeated, since drawing every element would take longer than all the runs
_MIB = 1 << 20
_STREAMED_BYTES = [_MIB, 8 * _MIB, 64 * _MIB, 512 * _MIB]  # the last is beyond nearly every cache
_SIDES = [256, 512, 1024, 2048, 4096]
# In seconds. Once a run or placing its operands takes this long, the next size would take eight times as long.
_LONG_RUN, _LONG_PLACING = 0.02, 0.3
_ROUND, _ROUNDS = 0.03, 3


class TimedWork(NamedTuple):
    operands: list[Tensor]
    amount: float  # of bytes or operations in a run
    size: str


class Trial(NamedTuple):
    name: str
    unit: str  # a billion of the amount in a second
    function: Callable[..., Tensor]
    sizes: list[int]
    workload: Callable[[int], TimedWork]


class Speed(NamedTuple):
    name: str
    unit: str
    value: float | None
    size: str | None
    problem: str | None = None


def trials() -> Iterator[Trial]:
    yield Trial("memory bandwidth", "GB/s", lambda x: x.sum("k"), _STREAMED_BYTES, _rows_to_sum)
    for held in ("bfloat16", _FORMAT):
        yield Trial(f"{held} product, one row", "GB/s", product, _STREAMED_BYTES, partial(_one_row, held))
    yield Trial("float32 product", "GFLOP/s", product, _SIDES, partial(_square, "float32"))
    in_bfloat16 = el.with_precision(product, "bfloat16")
    yield Trial("bfloat16 product", "GFLOP/s", in_bfloat16, _SIDES, partial(_square, "bfloat16"))
    yield Trial(f"{_FORMAT} product", "GFLOP/s", product, _SIDES, partial(_square, _FORMAT))


def measure(trial: Trial, device: str) -> Speed:
    """At the largest size that is quick enough and fits."""
    speed = Speed(trial.name, trial.unit, None, None)
    for size in trial.sizes:
        try:
            speed, is_enough = _measure_at(size, trial, device)
        except Exception as error:
            if isinstance(error, MemoryError) and speed.value is not None:
                break
            return Speed(trial.name, trial.unit, None, None, f"{type(error).__name__}: {error}")
        if is_enough:
            break
    return speed


def _measure_at(size: int, trial: Trial, device: str) -> tuple[Speed, bool]:
    started = time.perf_counter()
    workload = trial.workload(size)
    operands = [x.to(device) for x in workload.operands]
    placing = time.perf_counter() - started
    bound = el.compile(el.trace(trial.function, *operands), device).bind(*operands)
    _time_runs(bound, 2)  # which pack the weights, load the kernels and record a graph
    seconds = _time_runs(bound, 1)
    is_enough = seconds > _LONG_RUN or placing > _LONG_PLACING or size == trial.sizes[-1]
    if is_enough:
        runs = max(1, round(_ROUND / seconds))
        seconds = min(_time_runs(bound, runs) for _ in range(_ROUNDS))
    return Speed(trial.name, trial.unit, workload.amount / seconds / 1e9, workload.size), is_enough


def _time_runs(bound: Any, runs: int) -> float:
    """Seconds for each. A run may return before its work is done, so the clock stops once a result has been read."""
    started = time.perf_counter()
    for _ in range(runs):
        bound.run()
    result = bound.outputs[0]
    result[(-1,) * result.ndim].item()
    return (time.perf_counter() - started) / runs


def _row_bytes(held: str, depth: int) -> int:
    return depth // FORMATS[held].block * FORMATS[held].bytes if held in FORMATS else depth * np.dtype(held).itemsize


def _matrix(held: str, rows: int, depth: int) -> Tensor:
    """With the axes `n` and `k`."""
    rng, repeated = np.random.default_rng(0), np.arange(rows) % _DISTINCT_ROWS
    if held in FORMATS:
        return in_blocks(random_rows(rng, held, _DISTINCT_ROWS, depth)[repeated], held)
    return adopt(rng.standard_normal((_DISTINCT_ROWS, depth)).astype(held)[repeated], names=("n", "k"))


def _streamed(held: str, nbytes: int) -> TimedWork:
    rows = nbytes // _row_bytes(held, _DEPTH) // 64 * 64
    return TimedWork([_matrix(held, rows, _DEPTH)], rows * _row_bytes(held, _DEPTH), f"{nbytes // _MIB} MiB")


def _rows_to_sum(nbytes: int) -> TimedWork:
    return _streamed("float32", nbytes)


def _one_row(held: str, nbytes: int) -> TimedWork:
    """As in decoding, where the time goes into reading the weights."""
    weights = _streamed(held, nbytes)
    return weights._replace(operands=[_matrix("float32", 1, _DEPTH).rename(n="m"), *weights.operands])


def _square(held: str, side: int) -> TimedWork:
    operands = [_matrix("float32", side, side).rename(n="m"), _matrix(held, side, side)]
    return TimedWork(operands, 2 * side**3, f"{side} x {side} x {side}")
