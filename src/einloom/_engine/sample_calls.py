"""Steps on made-up tokens, for `einloom inspect` to time."""

from __future__ import annotations

from collections.abc import Iterator

from einloom._backends.device import Prepared
from einloom._engine.adapters import AdapterStack
from einloom._engine.cache import StateCache
from einloom._engine.cache_size import CacheSize, PoolSize
from einloom._engine.runner import StepRunner
from einloom._engine.sequences import Chunk, Scheduled
from einloom._engine.stepper import Params, Stepper, unit_bytes
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE


def sample_calls(
    stepper: Stepper, params: Params, tokens: int, stack: AdapterStack | None, scope: bytes
) -> Iterator[tuple[str, Prepared]]:
    """A prefill and the decoding step after it, each ready to run again."""
    ample = PoolSize(ceil_div(tokens + 1, PAGE), 0)
    cache = StateCache(CacheSize(dict.fromkeys(unit_bytes(stepper), ample), tokens + 1))
    runner, sequence = StepRunner(stepper, params, cache), Scheduled([1] * (tokens + 1), tokens, scope)
    cache.start(sequence, 0)
    for name, start, stop in (("prefill of", 0, tokens), ("decoding after", tokens, tokens + 1)):
        cache.provide(sequence)
        cache.room(sequence, stop)
        runner.run([Chunk(sequence, start, sequence.tokens[start:stop], 1)], stack)
        assert runner.kept_call is not None
        yield f"{name} {tokens}", runner.kept_call
        cache.advance(sequence, stop)
