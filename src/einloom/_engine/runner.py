"""Runs chunks of sequences through one model, as one flat step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.adapters import AdapterStack
from einloom._engine.page_memory import PageMemory
from einloom._engine.scheduler import Chunk, Scheduled
from einloom._engine.stepper import Params, Stepper
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE
from einloom._tensor.borrowing import borrowed

_BatchArrays = list[NDArray[np.int64]]  # the fields of a `StepBatch`


class Prediction:
    """What a step gave for its rows. The next step overwrites it."""

    def __init__(self, logits: Tensor, likeliest: list[int]) -> None:
        self._logits = logits
        self.likeliest = likeliest  # NO_TOKEN for a row whose largest logit is not finite

    @cached_property
    def rows(self) -> NDArray[np.float32]:
        """Under MPI every rank must ask, since this gathers them."""
        return borrowed(self._logits)


class StepRunner:
    """Passing hundreds of weights costs a tenth of a small model's token, so one call is kept and rebound."""

    def __init__(self, stepper: Stepper, params: Params, most_pages: int) -> None:
        self._stepper, self._params = stepper, params
        self._memory = PageMemory(stepper, most_pages)
        self._call: Prepared | None = None
        self._batch: _BatchArrays = []
        self._stack: AdapterStack | None = None

    def run(self, chunks: Sequence[Chunk[Any]], pages: int, stack: AdapterStack | None = None) -> Prediction:
        """All the chunks' pages are among the first `pages`, and their adapters are in the `stack`."""
        if pages > self._memory.capacity or stack is not self._stack:
            self._call, self._stack = None, stack
        if pages > self._memory.capacity:
            self._memory.grow(pages)
        is_same_shape = self._lay_out(chunks)
        if (call := self._call) is None:
            call = self._call_afresh()
        else:
            if not is_same_shape:
                others = {"page": self._memory.capacity, **(stack.extents if stack else {})}
                self._stepper.rebind(call, self._batch, others)
            call.run()
        logits, likeliest = call.results[:2]
        return Prediction(Tensor(logits), likeliest.stored().peek().tolist())

    def sample_calls(self, tokens: int, stack: AdapterStack | None, scope: bytes) -> Iterator[tuple[str, Prepared]]:
        """A prefill and the decoding step after it, each ready to run again."""
        sequence = Scheduled([], 0, scope)
        sequence.pages = list(range(ceil_div(tokens + 1, PAGE)))
        for name, start, count in (("prefill of", 0, tokens), ("decoding after", tokens, 1)):
            self.run([Chunk(sequence, start, [1] * count, 1)], len(sequence.pages), stack)
            assert self._call is not None
            yield f"{name} {tokens}", self._call

    def _call_afresh(self) -> Prepared:
        params = self._params | self._stack.params if self._stack else self._params
        before = self._memory.addresses()
        self._memory.layers, call = self._stepper.call(self._batch, params, self._memory.layers)
        if self._memory.addresses() == before:  # it wrote in place, so it can go on from there
            self._call = call
        return call

    def _lay_out(self, chunks: Sequence[Chunk[Any]]) -> bool:
        """Write the batch, and say whether it went into the arrays of the last one."""
        fields: list[list[int]] = [[], [], [], [], []]
        (ids, positions, owners, adapters, rows), reach = fields, 0
        for owner, (sequence, start, own, wanted) in enumerate(chunks):
            ids += own
            positions += range(start, start + len(own))
            owners += [owner] * len(own)
            adapters += [self._stack.place_of(sequence.scope) if self._stack else -1] * len(own)
            rows += range(len(ids) - wanted, len(ids))
            reach = max(reach, start + len(own))
        if not rows:
            rows.append(0)  # an extent cannot be zero
        shapes = [(len(ids),)] * 4 + [(len(chunks), self._columns(reach)), (len(rows),)]
        is_same_shape = [array.shape for array in self._batch] == shapes
        if not is_same_shape:
            self._batch = [np.zeros(shape, np.int64) for shape in shapes]
        *per_token, tables, wanted_rows = self._batch
        for array, values in zip((*per_token, wanted_rows), fields):
            array[:] = values
        for table, chunk in zip(tables, chunks):
            pages = chunk.sequence.pages[: len(table)]
            table[: len(pages)] = pages
        return is_same_shape

    def _columns(self, tokens: int) -> int:
        """A power of two, so that the batch seldom changes its shape."""
        return min(1 << (ceil_div(tokens, PAGE) - 1).bit_length(), self._stepper.most_columns)
