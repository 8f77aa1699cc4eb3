"""Runs chunks of sequences through one model, as one flat step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._backends.residency import Resident
from einloom._engine.adapters import AdapterStack
from einloom._engine.batch_arrays import BatchArrays
from einloom._engine.cache import StateCache
from einloom._engine.sequences import Chunk
from einloom._engine.state_memory import StateMemory
from einloom._engine.stepper import MOST_TOKENS, Params, Stepper
from einloom._tensor.borrowing import borrowed

_FEW_ROWS = 4  # that are fetched from an accelerator one by one, before all are

_row_at = el.jit(lambda logits, row: el.take(logits, row, "row"), dynamic={"row": MOST_TOKENS})


class Drawn(NamedTuple):
    """What a random stream draws with this key, and the key that it then has."""

    key: np.int64
    token: int
    next_key: np.int64


class Prediction:
    """What a step gave for its rows. The next step overwrites it."""

    def __init__(self, logits: Tensor, likeliest: list[int], is_remote: bool = False) -> None:
        """It `is_remote` if the logits lie whole in a memory from which the host would have to copy them."""
        self.logits, self.is_remote = logits, is_remote
        self.likeliest = likeliest  # NO_TOKEN for a row whose largest logit is not finite
        self.drawn_ahead: dict[int, Drawn] = {}  # by row
        self._fetched: dict[int, NDArray[np.float32]] = {}

    @cached_property
    def rows(self) -> NDArray[np.float32]:
        """Under MPI every rank must ask, since this gathers them."""
        return borrowed(self.logits)

    def row(self, row: int) -> NDArray[np.float32]:
        """One request that needs its logits on the host does not bring the whole batch's there."""
        if row not in self._fetched:
            is_alone = self.is_remote and len(self._fetched) < _FEW_ROWS < len(self.likeliest)
            self._fetched[row] = borrowed(_row_at(self.logits, np.int64(row))) if is_alone else self.rows[row]
        return self._fetched[row]


class StepRunner:
    """Passing hundreds of weights costs a tenth of a small model's token, so one call is kept and rebound."""

    def __init__(self, stepper: Stepper, params: Params, cache: StateCache, is_draft_model: bool = False) -> None:
        self._stepper, self._params = stepper, params
        self._memory = StateMemory(stepper, stepper.kinds(is_draft_model), cache)
        self.routes = cache.routes[stepper.slots(is_draft_model)] if stepper.is_recurrent else None
        self._batch = BatchArrays(stepper, [cache.tables[kind] for kind in stepper.page_kinds], self.routes)
        self._call: Prepared | None = None
        self._stack: AdapterStack | None = None

    def run(self, chunks: Sequence[Chunk[Any]], stack: AdapterStack | None = None) -> Prediction:
        """The cache has made room for the chunks, and their adapters are in the `stack`."""
        if stack is not self._stack:
            self._call, self._stack = None, stack
        is_same_shape = self._batch.write(chunks, stack)
        if self._memory.is_outgrown():
            self._call = None
            self._memory.grow()
        if (call := self._call) is None:
            call = self._call_afresh()
        else:
            if not is_same_shape:
                extents = self._batch.extents | self._memory.capacities | (stack.extents if stack else {})
                call.rebind(self._batch.arrays, tuple(extents[name] for name in sorted(extents)))
            call.run()
        logits, likeliest = call.results[:2]
        is_remote = isinstance(logits.storage, Resident) and not logits.storage.memory.is_unified
        return Prediction(Tensor(logits), likeliest.stored().peek().tolist(), is_remote)

    @property
    def kept_call(self) -> Prepared | None:
        return self._call

    def _call_afresh(self) -> Prepared:
        params = self._params | self._stack.params if self._stack else self._params
        before = self._memory.addresses()
        self._memory.layers, call = self._stepper.call(self._batch.arrays, params, self._memory.layers)
        if self._memory.addresses() == before:  # it wrote in place, so it can go on from there
            self._call = call
        return call
