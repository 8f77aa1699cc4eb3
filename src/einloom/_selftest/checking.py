"""What a check is, and when it passes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._backends.accelerator import allows_tf32
from einloom._backends.registry import find_device
from einloom._storage.dtypes import FLOAT32, FLOATS, Array

# A float result may be off by this many units in the last place of its largest element. That is what sums of some
# hundred terms in another order, and a chain of functions with an error of a few units each, can come to.
_PLACES = 64
# Both sides round a 16-bit result once, from float32 values that differ by far less than its last place.
_PLACES_IN_16_BITS = 1
_TF32_PLACES, _TF32_EPS = 8, 2.0**-10


class Compared(NamedTuple):
    got: Tensor | Array
    wanted: Tensor | Array


class MachineCheck(NamedTuple):
    """`run` takes a device's name, and a generator of random numbers that is seeded alike on every machine."""

    name: str
    run: Callable[[str, np.random.Generator], Sequence[Compared]]
    of_fusion: bool = False  # if so, a device fuses its operations however long that takes


class Finding(NamedTuple):
    name: str
    passed: bool
    error: float | None  # the largest difference, or None if it is not a finite number
    problem: str | None = None


def compiled(name: str, function: Callable[..., Any], draw: Callable[[np.random.Generator], Any]) -> MachineCheck:
    """A check of a function, compiled for the device, against its eager self on the host."""
    return MachineCheck(name, lambda device, rng: both_ways(device, function, *draw(rng)))


def both_ways(device: str, function: Callable[..., Any], *arguments: Any) -> list[Compared]:
    on_host = [el.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments]
    wanted = function(*on_host)
    got = el.jit(function, device=device)(*[x.to(device) for x in on_host])
    return list(map(Compared._make, zip(el.tree.flatten(got)[0], el.tree.flatten(wanted)[0], strict=True)))


def normal(rng: np.random.Generator, *shape: int, dtype: str = "float32", names: str | None = None) -> Tensor:
    return el.tensor(rng.standard_normal(shape).astype(dtype), names.split() if names else None)


def judge(check: MachineCheck, device: str) -> Finding:
    rng = np.random.default_rng(zlib.crc32(check.name.encode()))
    try:
        with nullcontext() if check.of_fusion else find_device(device).sparing_the_compiler():
            pairs = [(np.asarray(got), np.asarray(wanted)) for got, wanted in check.run(device, rng)]
    except Exception as error:  # whatever a faulty back end raises, the other checks still have something to tell
        return Finding(check.name, False, None, f"{type(error).__name__}: {error}")
    errors, problems = zip(*(_difference(got, wanted, device) for got, wanted in pairs))
    problem = next((f"result {number} {text}" for number, text in enumerate(problems) if text), None)
    return Finding(check.name, problem is None, max(errors) if math.isfinite(max(errors)) else None, problem)


def _difference(got: Array, wanted: Array, device: str) -> tuple[float, str | None]:
    """The largest one, and what is wrong, if anything is."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf, f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    ours, theirs = got.astype(np.float64).ravel(), wanted.astype(np.float64).ravel()
    # Compared in their own dtype, since float64 does not hold every integer.
    differs = (got != wanted).ravel() & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0, None
    ours, theirs = ours[differs], theirs[differs]
    distances = np.nan_to_num(np.abs(ours - theirs), nan=math.inf, posinf=math.inf)
    if wanted.dtype not in FLOATS:
        distances = np.maximum(distances, 1)
    worst, allowed = distances.argmax(), _tolerance(wanted, device)
    if distances[worst] <= allowed:
        return float(distances[worst]), None
    found = f"has {ours[worst]:.8g} where the reference has {theirs[worst]:.8g}"
    return float(distances[worst]), f"{found}; {allowed:.2g} is allowed"


def _tolerance(wanted: Array, device: str) -> float:
    if wanted.dtype not in FLOATS:
        return 0.0
    values = np.abs(wanted.astype(np.float64))
    # At least 1, the size of the operands, since a small result may be the difference of such numbers.
    largest = float(values[np.isfinite(values)].max(initial=1))
    if wanted.dtype == FLOAT32 and device != "cpu" and allows_tf32():
        return _TF32_PLACES * _TF32_EPS * largest
    places = _PLACES_IN_16_BITS if wanted.dtype.itemsize == 2 else _PLACES
    return places * el.finfo(wanted.dtype).eps * largest
