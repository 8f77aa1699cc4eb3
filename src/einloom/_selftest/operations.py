"""Checks of the table of operations, of what it cannot hold, and of the ways to call a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._selftest.checking import Compared, MachineCheck, both_ways, compiled, normal
from einloom._selftest.samples.sample import Sample
from einloom._selftest.samples.table import SAMPLES

# A derivative costs several more kernels. These have the primitives that no function has by itself.
_DIFFERENTIATED = ("prod and cumulative_prod", "layer_norm", "cross_entropy", "take", "scan", "custom_jvp")
_ALSO_IN_16_BITS = {"softmax": "bfloat16", "rms_norm": "bfloat16", "silu": "float16"}
_THREADS, _CALLS_IN_THREADS = 3, 24


def operation_checks() -> Iterator[MachineCheck]:
    for name, sample in SAMPLES.items():
        yield _of_sample(name, sample, sample.function)
    for name in _DIFFERENTIATED:
        yield _of_sample(f"{name}, gradient", SAMPLES[name], with_gradients(SAMPLES[name].function))
    for name, dtype in _ALSO_IN_16_BITS.items():
        yield _of_sample(f"{name} in {dtype}", SAMPLES[name], SAMPLES[name].function, dtype)._replace(of_fusion=True)
    yield compiled("while_loop", _halved_until_small, lambda rng: [normal(rng, 3, 5)])
    yield compiled("custom_vjp", with_gradients(_with_own_gradient()), lambda rng: [normal(rng, 3, 5)])
    yield compiled("loss over a large vocabulary, gradient", _slope_under_frozen_head, _large_head)
    yield compiled("long rows and columns", _along_long_axes, lambda rng: [normal(rng, 40, 700)])
    yield compiled("sorting long rows", lambda x: (el.top_k(x, 5), el.sort(x)), lambda rng: [normal(rng, 3, 300)])
    yield MachineCheck("dynamic extents", _of_several_lengths)
    yield MachineCheck("eager operations", _eagerly)
    yield MachineCheck("repeated runs of a bound executable", _run_again, of_fusion=True)
    yield MachineCheck("calls from worker threads", _from_threads)


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """The result, and each argument's gradient of half its sum of squares."""

    def both(*arguments: Tensor) -> Any:
        result, pull = el.vjp(function, *arguments)
        return result, pull(result)

    return both


def _of_sample(name: str, sample: Sample, function: Callable[..., Any], dtype: str = "float32") -> MachineCheck:
    return compiled(name, function, lambda _: sample.draw(dtype=dtype))


def _halved_until_small(x: Tensor) -> Any:
    """It also counts its turns, so that one wrong kernel is not enough to make it go on for ever."""

    def goes_on(state: tuple[Tensor, Tensor]) -> Tensor:
        return (el.abs(state[0]).max() > 0.3) & (state[1] < 10)

    return el.while_loop(goes_on, lambda state: (state[0] / 2, state[1] + 1), (x, el.tensor(0)))


def _with_own_gradient() -> Callable[..., Tensor]:
    sine = el.custom_vjp(el.sin)
    sine.defvjp(lambda x: (el.sin(x), x), lambda x, cotangent: (cotangent * x,))
    return sine


def _large_head(rng: np.random.Generator) -> list[Tensor]:
    """Enough logits for the loss to be taken in chunks."""
    tokens, vocab, depth = 256, 8192, 8
    return [normal(rng, tokens, depth), normal(rng, depth, vocab), el.tensor(rng.integers(vocab, size=tokens))]


def _slope_under_frozen_head(x: Tensor, head: Tensor, targets: Tensor) -> Any:
    return el.value_and_grad(lambda x: nn.cross_entropy(x @ head, targets).sum())(x)


def _along_long_axes(x: Tensor) -> tuple[Tensor, ...]:
    """The table's rows are too short for threads to share one."""
    return x.sum(0), (x * x).sum(), x.argmax(1), x.cumsum(1), nn.softmax(x) * 100, nn.rms_norm(x, None)


def _centred(x: Tensor) -> Tensor:
    return x - x.mean("seq")


def _of_several_lengths(device: str, rng: np.random.Generator) -> list[Compared]:
    centred = el.jit(_centred, device=device, dynamic={"seq": 64})
    operands = [normal(rng, length, 5, names="seq dim") for length in (7, 3, 20)]
    return [Compared(centred(x), _centred(x)) for x in operands]


def _layer(x: Tensor, w: Tensor) -> Tensor:
    return el.tanh(x @ w / 8) + x


def _eagerly(device: str, rng: np.random.Generator) -> list[Compared]:
    """On the CPU that is the reference itself, so the other side is compiled."""
    x, w = normal(rng, 5, 64), normal(rng, 64, 64)
    return [Compared(_layer(x.to(device), w.to(device)), el.jit(_layer, device="cpu")(x, w))]


def _run_again(device: str, rng: np.random.Generator) -> list[Compared]:
    """A GPU records the second run, and replays it from then on."""
    x, w = normal(rng, 5, 64).numpy().copy(), normal(rng, 64, 64)
    bound = el.compile(el.trace(_layer, x, w), device).bind(x, w.to(device))
    pairs = []
    for _ in range(4):
        x[...] = normal(rng, 5, 64).numpy()
        bound.run()
        pairs.append(Compared(bound.outputs[0].numpy().copy(), _layer(el.tensor(x), w)))
    return pairs


def _from_threads(device: str, rng: np.random.Generator) -> list[Compared]:
    def call(x: Tensor) -> list[Compared]:
        return [Compared(np.asarray(got), wanted) for got, wanted in both_ways(device, _layer, x, w)]

    w, rows = normal(rng, 64, 64), [normal(rng, 5, 64) for _ in range(_CALLS_IN_THREADS)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return [pair for pairs in pool.map(call, rows) for pair in pairs]
