"""Summing, gathering and scattering contiguous arrays in place, among the ranks of a communicator.

MPI only moves the bytes. Its own sums go in an order that depends on the size of the message and on which ranks share
a host. These go in the order of the ranks, so an element has the same bits in every rank and in every run.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom._distributed.waiting import wait
from einloom._storage.dtypes import Array

_MESSAGE_BYTES = 1 << 19  # so that what arrives is added while it is still in the cache
_SHORT_BYTES = 1 << 14  # up to which latency counts for more than traffic


class Buffers:
    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._rank, self._count = communicator.rank, communicator.size
        self._others = [(self._rank + distance) % self._count for distance in range(1, self._count)]
        self._inboxes = np.empty((self._count, _MESSAGE_BYTES), np.uint8)

    def sum(self, buffer: Array) -> None:
        """Each rank adds up a part, and sends the others its totals."""
        flat = buffer.reshape(-1)
        if flat.nbytes <= _SHORT_BYTES:
            self._add_up([flat] * self._count)
            return
        stretch = self._count * (_MESSAGE_BYTES // flat.itemsize)
        for start in range(0, flat.size, stretch):
            parts = np.array_split(flat[start : start + stretch], self._count)
            self._add_up(parts)
            self._swap([parts[self._rank]] * self._count, parts)

    def gather(self, buffer: Array) -> None:
        for rows in self._in_messages(buffer):
            self._swap([rows[self._rank]] * self._count, rows)

    def scatter(self, buffer: Array) -> None:
        for rows in self._in_messages(buffer):
            self._add_up(rows)
            for other in self._others:
                rows[other][...] = 0

    def _in_messages(self, buffer: Array) -> list[list[Array]]:
        """Its rows, a few columns at a time."""
        rows, width = buffer.reshape(self._count, buffer.size // self._count), _MESSAGE_BYTES // buffer.itemsize
        return [list(rows[:, start : start + width]) for start in range(0, rows.shape[1], width)]

    def _add_up(self, parts: list[Array]) -> None:
        """Send each rank its part, and replace this rank's by the sum of all that are meant for it."""
        own = parts[self._rank]
        terms = [inbox[: own.nbytes].view(own.dtype) for inbox in self._inboxes]
        self._swap(parts, terms)
        terms[self._rank] = own
        for term in terms[1:-1]:
            terms[0] += term
        np.add(terms[0], terms[-1], out=own)

    def _swap(self, outgoing: list[Array], incoming: list[Array]) -> None:
        """Both have an array for each rank. Those for this one are left alone."""
        requests = [self._communicator.Irecv(incoming[other].view(np.uint8), other) for other in self._others]
        requests += [self._communicator.Isend(outgoing[other].view(np.uint8), other) for other in self._others]
        for request in requests:
            wait(request)
