"""Checks of dense, quantised and grouped products. Few rows and many rows take different kernels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._ops.block_rounding import RUN
from einloom._selftest.checking import MachineCheck, compiled, normal
from einloom._selftest.samples.blocks import in_blocks, random_rows
from einloom._storage.block_table import FORMATS

# No multiples of a tile, so that each kernel also runs its edges.
_ROWS = {"one row": 1, "few rows": 3, "many rows": 70}
_OUTPUTS, _DENSE_DEPTH, _BLOCK_DEPTH = 83, 328, 512
_EXPERTS = 4


def product_checks() -> Iterator[MachineCheck]:
    for label, rows in _ROWS.items():
        for dtype in ("float32", "bfloat16", "float16"):
            yield compiled(f"{dtype} product, {label}", product, partial(_dense, rows, dtype, dtype))
        yield compiled(f"float32 by bfloat16 product, {label}", product, partial(_dense, rows, "float32", "bfloat16"))
    for format_ in FORMATS:
        for label in ("few rows", "many rows"):
            yield compiled(f"{format_} product, {label}", product, partial(_quantised, _ROWS[label], format_))
        yield compiled(f"{format_} gather", lambda w, ids: el.take(w, ids, "n"), partial(_looked_up, format_))
    yield compiled("q4_k product, one row", product, partial(_quantised, 1, "q4_k"))
    yield compiled("q4_k product, transposed", lambda y, w: el.contract(y, w, "n"), _cotangents)
    for label in ("few rows", "many rows"):
        for held in ("float32", "bfloat16", "q4_k"):
            yield compiled(f"grouped {held} product, {label}", _by_experts, partial(_routed, _ROWS[label], held))


def product(x: Tensor, weight: Tensor) -> Tensor:
    return el.contract(x, weight, "k")


def _dense(rows: int, dtype: str, weight_dtype: str, rng: np.random.Generator) -> list[Tensor]:
    x = normal(rng, rows, _DENSE_DEPTH, dtype=dtype, names="m k")
    return [x, normal(rng, _OUTPUTS, _DENSE_DEPTH, dtype=weight_dtype, names="n k")]


def _blocks(rng: np.random.Generator, format_: str, outputs: int = _OUTPUTS) -> Tensor:
    return in_blocks(random_rows(rng, format_, outputs, _BLOCK_DEPTH), format_)


def _rows_to_round(rng: np.random.Generator, rows: int) -> Tensor:
    """Rounding to 8 bits changes them, but none lies near a tie, where a last bit would decide a whole step."""
    runs = rows, _BLOCK_DEPTH // RUN
    steps = rng.integers(-126, 127, (*runs, RUN)) + rng.uniform(-0.4, 0.4, (*runs, RUN))
    steps[..., 7] = rng.choice([-127, 127], runs)
    values = steps * rng.uniform(0.005, 0.02, (*runs, 1))
    return el.tensor(values.reshape(rows, _BLOCK_DEPTH).astype(np.float32), ("m", "k"))


def _quantised(rows: int, format_: str, rng: np.random.Generator) -> list[Tensor]:
    return [_rows_to_round(rng, rows), _blocks(rng, format_)]


def _looked_up(format_: str, rng: np.random.Generator) -> list[Tensor]:
    return [_blocks(rng, format_), el.tensor([_OUTPUTS - 1, 0, 1, 65, 2], "m")]


def _cotangents(rng: np.random.Generator) -> list[Tensor]:
    return [normal(rng, 20, _OUTPUTS, names="m n"), _blocks(rng, "q4_k")]


def _by_experts(x: Tensor, stacked: Tensor, choices: Tensor) -> Tensor:
    return el.grouped_contract(x, stacked.split_axis("n", expert=_EXPERTS, n=64), choices, "k")


def _routed(rows: int, held: str, rng: np.random.Generator) -> list[Tensor]:
    outputs = _EXPERTS * 64
    if held in FORMATS:
        stacked = _blocks(rng, held, outputs)
    else:
        stacked = normal(rng, outputs, _BLOCK_DEPTH, dtype=held, names="n k")
    return [_rows_to_round(rng, rows), stacked, el.tensor(rng.integers(_EXPERTS, size=(rows, 2)), ("m", "choice"))]
